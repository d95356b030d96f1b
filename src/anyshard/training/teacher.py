"""A frozen teacher in its own layout. Its last hidden states go to the student's ranks, which make its logits."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from anyshard.checkpoint.lora import merged
from anyshard.comm.mesh import Mesh
from anyshard.comm.transfer import Transfer
from anyshard.comm.world import World
from anyshard.data.microbatch import MicroBatch
from anyshard.engine.engine import Engine
from anyshard.layout.boxes import Box
from anyshard.model.context_parallel import TokenShare
from anyshard.model.divergence import TeacherHead
from anyshard.model.tensors import EMBEDDING
from anyshard.run.plan import RunPlan
from anyshard.state.param import Held
from anyshard.training.companions import Companion, base_for, load_model

_Annotated = list[tuple[MicroBatch, Tensor]]
"""Micro-batches, each with the hidden states of this rank's scored tokens: [own scored, h]."""


class Teacher:
    """All ranks make each call together. It needs no gradient, so any samples will do, a student's own included."""

    def __init__(self, plan: RunPlan, student: Engine, world: World, resources: ExitStack) -> None:
        assert plan.teacher is not None
        source, self._world, self._dtype = plan.teacher.source, world, plan.dtype
        self._architecture, self._student = source.transformer, student
        own_plan = dataclasses.replace(plan, kernels=plan.teacher.kernels)
        self.engine = load_model(own_plan, source, plan.teacher.parallel, world, resources)
        base = base_for(plan, plan.teacher.stored, self._architecture, world, frozen=True)
        self.companion = Companion(self.engine, self._architecture, base)
        self._head = self._empty_head()
        world.host.together(lambda: merged(source).read_all(held for held in self._head if held.box.numel))

    @property
    def head(self) -> TeacherHead:
        weight, *bias = (held.tensor for held in self._head)
        a = self._architecture
        return TeacherHead(weight, bias[0] if bias else None, a.logit_scale, a.logit_cap)

    def follow(self, student: Engine) -> None:
        """The student has a new layout. The teacher keeps its own, and only its output matrix moves."""
        self._student, before = student, self._head
        self._head = self._empty_head()
        held, wanted = ([each for each in side if each.box.numel] for side in (before, self._head))
        Transfer(self._world, held, wanted).run()

    def annotate(self, batches: Sequence[MicroBatch], deal: Callable[[Mesh], Sequence[MicroBatch]]) -> list[MicroBatch]:
        """Return the student's micro-batches with their `teacher_states`.

        deal: makes this rank's micro-batches of the same samples, under another mesh.
        """
        own, student = self.engine.mesh, self._student.mesh
        same_ranks = own.in_step == student.in_step and all(
            own.layout.size(axis) == student.layout.size(axis) for axis in ("tp", "cp", "pp")
        )
        held: _Annotated = []
        self.engine.forward(
            batches if same_ranks else deal(own),
            lambda output, batch: held.append((batch, output.features().to(self._keeper, non_blocking=same_ranks))),
        )
        wanted = held if same_ranks else self._sent(held, batches)
        return [dataclasses.replace(batch, teacher_states=states) for batch, states in wanted] or list(batches)

    @property
    def _keeper(self) -> torch.device:
        """Where a step's hidden states wait."""
        return torch.device("cpu") if self._student.config.activation_cpu_offload else self._world.device

    @property
    def _has_logits(self) -> bool:
        return self._student.mesh.at.pp == self._student.mesh.layout.pp - 1

    def _sent(self, held: _Annotated, batches: Sequence[MicroBatch]) -> _Annotated:
        """The scored tokens of all the samples, in order, are the rows of one logical tensor, which is resharded."""
        student, width = self._student.mesh, self._architecture.hidden_size
        wanted: _Annotated = []
        for batch in batches if self._has_logits else ():
            rows = len(batch.scored_on_host[TokenShare(student.cp, batch).scored])
            wanted.append((batch, torch.zeros(rows, width, dtype=self._dtype, device=self._keeper)))
        Transfer(self._world, self._as_rows(held, self.engine.mesh), self._as_rows(wanted, student)).run()
        return wanted

    def _empty_head(self) -> list[Held]:
        """Return memory for the teacher's output matrix and bias, in the rows that this rank has of the student's."""
        student, a = self._student, self._architecture
        if not self._has_logits:
            return []
        assert student.architecture is not None
        table = student.model.tensors()[EMBEDDING if student.architecture.tied else "head.weight"]
        own = table.box(student.mesh.layout, student.mesh.at).along(0)
        rows, specs = range(min(own.start, a.vocab_size), min(own.stop, a.vocab_size)), self.engine.model.tensors()
        names = [name for name in (EMBEDDING if a.tied else "head.weight", "head.bias") if name in specs]
        boxes = {name: Box.whole(specs[name].shape).narrow(0, rows) for name in names}
        device = self._world.device
        return [Held(name, box, torch.empty(box.size, dtype=self._dtype, device=device)) for name, box in boxes.items()]

    def _as_rows(self, annotated: _Annotated, mesh: Mesh) -> list[Held]:
        """Under every layout, the replicas take consecutive samples in the order of their ranks."""
        real = [(batch, states) for batch, states in annotated if not batch.filler]
        by_replica = torch.zeros(mesh.layout.dp, dtype=torch.int64)
        if mesh.at.tp == mesh.at.cp == 0:
            by_replica[mesh.at.dp] = sum(len(batch.scored) for batch, _ in real)
        start, boxes = int(self._world.host.all_reduce(by_replica)[: mesh.at.dp].sum()), []
        for batch, states in real:
            first = start + (TokenShare(mesh.cp, batch).scored.start or 0)
            if len(states):
                boxes.append(Held("hidden", Box((first, 0), tuple(states.shape)), states))
            start += len(batch.scored)
        return boxes
