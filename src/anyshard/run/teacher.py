"""Finding the model that a run distils, checking that it suits the student, and laying it out."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch

from anyshard.checkpoint.formats import open_checkpoint, open_companion
from anyshard.checkpoint.initial import Initializer
from anyshard.checkpoint.stored import Checkpoint
from anyshard.config.architecture import Architecture
from anyshard.config.parallel import UNSPLIT, ParallelConfig, largest_divisor
from anyshard.config.train import TrainConfig
from anyshard.data.text.tokenizer import Tokenizer
from anyshard.data.text.tokenizer_files import from_files
from anyshard.errors import InputError
from anyshard.kernels.interface import Kernels
from anyshard.kernels.reference import REFERENCE
from anyshard.layout.grid import Layout
from anyshard.model.choice import model_of
from anyshard.model.protocol import Model
from anyshard.run.execution import Hardware
from anyshard.run.origin import Origin
from anyshard.terminal import abbreviated

ROLE = "teacher"
_MOST_PADDING = 4096
"""Rows beyond the tokenizer's that a vocabulary may have, if nothing else shows that it is the same."""


@dataclass(frozen=True)
class TeacherPlan:
    name: str
    stored: Checkpoint
    source: Checkpoint
    """As it is loaded: without the heads and the prediction depths that no logit needs."""
    model: Model
    parallel: ParallelConfig
    layout: Layout
    warnings: tuple[str, ...]
    kernels: Kernels = REFERENCE
    """Left to `with_kernels`, as the student's are."""

    def memory_bytes(self, student: ParallelConfig, tokens: int) -> int:
        """Estimate what it adds to a rank: its weights, its output matrix once more, and a step's hidden states."""
        a, layout = self.source.transformer, self.layout
        weights = sum(spec.largest_box(layout) for spec in self.model.tensors().values()) / layout.pp
        if self.parallel.zero == 3:
            weights /= self.parallel.shards(layout.copies // layout.ep_copies, layout.ep_copies)
        # They exist twice while they travel.
        states = tokens / layout.copies + tokens * student.ranks_per_copy / layout.world_size
        states *= not student.activation_cpu_offload
        elements = weights + (a.vocab_size / student.tp + states) * a.hidden_size
        return int(elements * getattr(torch, self.model.dtype).itemsize)

    def with_shared_ids(self, student: Architecture) -> Architecture:
        """Return the student without the padding that the teacher lacks, and that no sample may therefore use."""
        return dataclasses.replace(student, vocab_size=min(student.vocab_size, self.source.transformer.vocab_size))

    def describe(self) -> str:
        size = abbreviated(sum(spec.numel for spec in self.model.tensors().values()))
        sharded = self.parallel.zero == 3 and self.layout.copies > 1
        return f"{self.name}, {size} parameters, {self.layout}" + (", sharded" if sharded else "")


def plan_teacher(
    config: TrainConfig, origin: Origin, student: Architecture, tokenizer: Tokenizer | None, length: int, ranks: int
) -> TeacherPlan | None:
    """A resumed run keeps the teacher that it began with, unless the flag names another. length: --seq-length."""
    if not config.distills:
        return None
    named, checkpoint, warnings = config.distillation.teacher_model, origin.checkpoint, list[str]()
    before = checkpoint.settings.get("teacher_model") if checkpoint else None
    if checkpoint and origin.progress and ROLE in checkpoint.companions and named in (None, before):
        stored, name = open_companion(checkpoint, ROLE), named or before or "that of the checkpoint"
    elif named:
        stored, name = open_checkpoint(named, implementation=config.model.implementation), named
        stored.check_understood(config.checkpoint.ignore_checkpoint_args, False)
        _check_model(stored, name)
        warnings += _check_vocabulary(stored, name, student, tokenizer)
    else:
        raise InputError("--objective distill needs a teacher; give --teacher-model.")
    found = stored.transformer
    if length > found.max_positions and found.positions != "alibi":
        raise InputError(f"the teacher {name} has only {found.max_positions} positions; lower --seq-length to that.")
    if config.data.prefixlm and (found.delta or found.hosted):
        raise InputError(f"the teacher {name} cannot let a prompt see its later tokens; drop --prefixlm.")
    source = Initializer(0).extend(stored, dataclasses.replace(found.trunk, score_head=None))
    model = model_of(config, source.transformer, length)
    parallel = _parallel(config, model, found.num_layers, ranks, warnings)
    try:
        layout = model.layout(parallel, ranks)
    except InputError as error:
        raise InputError(f"for the teacher, whose layout --teacher-tp and --teacher-pp set: {error}") from None
    if (config.distillation.teacher_ep or 0) > layout.ep:
        why = "it must divide the ranks of a stage, and the teacher must have that many experts"
        warnings.append(f"--teacher-ep {config.distillation.teacher_ep} becomes {layout.ep}: {why}.")
    if config.distillation.teacher_fsdp and layout.copies == 1:
        warnings.append("--teacher-fsdp has no effect with one replica of the teacher; --nproc-per-node starts more.")
    return TeacherPlan(name, stored, source, model, parallel, layout, tuple(warnings))


def beside_teacher(hardware: Hardware, teacher: TeacherPlan | None, config: TrainConfig, samples: int) -> Hardware:
    """Return the hardware with the memory that is left for the student. samples: of a step."""
    if teacher is None:
        return hardware
    taken = teacher.memory_bytes(config.parallel, samples * (teacher.model.seq_length or 1))
    return dataclasses.replace(hardware, memory_per_rank=max(hardware.memory_per_rank - taken, 0))


def _check_model(stored: Checkpoint, name: str) -> None:
    found = stored.architecture
    if not (found and stored.pieces and found.causal and found.lm_head):
        raise InputError(f"--teacher-model {name} is no causal language model with weights; name one that is.")


def _check_vocabulary(stored: Checkpoint, name: str, student: Architecture, tokenizer: Tokenizer | None) -> list[str]:
    """Each id that the student can meet must mean the same to the teacher. The rows beyond those are padding."""
    size, theirs = stored.transformer.vocab_size, from_files(stored.assets)
    needed = min(tokenizer.vocab_size, student.vocab_size) if tokenizer else min(size, student.vocab_size)
    fix = "give --teacher-model a model with the student's tokenizer"
    if tokenizer and theirs:
        for number in range(needed):
            own = tokenizer.vocabulary.token_of(number)
            other = theirs.vocabulary.token_of(number) if number < len(theirs.vocabulary) else None
            if own != other:
                meaning = "nothing" if other is None else repr(other)
                raise InputError(
                    f"the teacher {name} has another tokenizer: id {number} is {own!r} to the student, and {meaning} "
                    f"to the teacher; {fix}."
                )
    padded = (tokenizer and theirs) or max(size, student.vocab_size) - needed <= _MOST_PADDING
    if size < needed or not padded:
        own_size = needed if tokenizer else student.vocab_size
        raise InputError(f"the teacher {name} has {size} token ids, but the student has {own_size}; {fix}.")
    if tokenizer and theirs:
        return []
    return [f"{name if tokenizer else 'the student'} has no tokenizer, so nothing shows that its ids mean the same."]


def _parallel(config: TrainConfig, model: Model, layers: int, ranks: int, warnings: list[str]) -> ParallelConfig:
    """Return the student's grid, as far as the teacher fits it, unless the flags give it one of its own."""
    flags, student = config.distillation, config.parallel
    if flags.teacher_tp or flags.teacher_pp:
        # An elastic job changes its size, and the layout never changes the result.
        asked = flags.teacher_tp or 1, flags.teacher_pp or 1
        tp = largest_divisor(ranks, asked[0])
        pp = largest_divisor(ranks // tp, asked[1])
        if (tp, pp) != asked:
            change = f"--teacher-tp {asked[0]} x --teacher-pp {asked[1]} does not divide the job's {ranks} processes"
            if student.bitwise and tp != asked[0]:
                raise InputError(f"{change}, and --bitwise must keep it; change one of them.")
            warnings.append(f"{change}, and becomes {tp} x {pp}.")
    else:
        tp, pp = largest_divisor(student.tp, model.largest_tp), largest_divisor(student.pp, layers)
    changes: dict[str, Any] = {"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp}
    changes |= {"context_parallel_size": student.cp, "expert_model_parallel_size": flags.teacher_ep or student.ep}
    sharded = student.zero == 3 if flags.teacher_fsdp is None else flags.teacher_fsdp
    changes |= {"fsdp": sharded, "zero_stage": None, "use_distributed_optimizer": False, "keep_gathered": None}
    return dataclasses.replace(student, **UNSPLIT | changes, nproc_per_node=None)
