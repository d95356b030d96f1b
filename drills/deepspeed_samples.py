"""Let DeepSpeed itself write ZeRO checkpoints on a CPU, with what it holds at the save and how it goes on.

    pip install deepspeed
    DS_ACCELERATOR=cpu python -m drills.deepspeed_samples tests/checkpoint/deepspeed [CASE ...]

A case's archive has the run (`ckpt`), `expected.npz` with the state that DeepSpeed's own accessors return, and
`about.json` with the flags that resume it and the losses of the next steps.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import zlib
from argparse import Namespace
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import deepspeed
import numpy as np
import torch
import torch.distributed as dist
from deepspeed.runtime.pipe.topology import PipelineParallelGrid, PipeModelDataParallelTopology
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

from drills import deepspeed_model as gpt

SAVED_AT, LAST_STEP, BATCH, LENGTH, VOCABULARY, RATE = 3, 5, 6, 5, 22, 0.01
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
DATA_FLAGS = [
    *("--mock-data", "--tokenizer-type", "NullTokenizer", "--vocab-size", str(VOCABULARY - 1), "--seed", "7"),
    *("--seq-length", str(LENGTH), "--global-batch-size", str(BATCH), "--train-iters", str(LAST_STEP)),
    *("--data-order", "megatron"),
]
MICROSOFT = {"num_experts": [1], "normalization": "layernorm", "add_position_embedding": True}
MODELS = {
    "bloom": {"embed_layernorm": True, "glu_activation": None, "position_embedding_type": "absolute"},
    "gpt": MICROSOFT,
    "llama": MICROSOFT
    | {"normalization": "rmsnorm", "swiglu": True, "add_bias_linear": False, "num_key_value_heads": 2}
    | {"use_rotary_position_embeddings": True, "add_position_embedding": False, "rope_theta": 100}
    | {"untie_embeddings_and_output_weights": True, "num_attention_heads": 4, "kv_channels": 2},
}


@dataclass(frozen=True)
class Case:
    model: str
    precision: str
    zero: dict[str, Any]
    tp: int = 1
    pp: int = 0
    """0 is --no-pipeline-parallel."""
    dp: int = 1
    config: dict[str, Any] = field(default_factory=dict)
    frozen: str = ""

    @property
    def processes(self) -> int:
        return self.tp * max(self.pp, 1) * self.dp


FLOAT32_GRADIENTS = {"data_types": {"grad_accum_dtype": "fp32"}}
SMALL_SUB_GROUPS = {"stage": 3, "sub_group_size": 100, "stage3_param_persistence_threshold": 0}
CASES = {
    "stage1-pipeline": Case("bloom", "fp32", {"stage": 1}, pp=2, dp=2),
    "stage1-fp16-elastic": Case("gpt", "fp16", {"stage": 1, "elastic_checkpoint": True}, pp=1, dp=3),
    "bf16-pipeline": Case("llama", "bf16", {"stage": 1}, tp=2, pp=2, config=FLOAT32_GRADIENTS),
    "bf16-replicas": Case("bloom", "bf16", {"stage": 1}, pp=1, dp=3, config=FLOAT32_GRADIENTS),
    "bf16-stage0": Case("gpt", "bf16", {"stage": 0}, pp=2),
    "stage2-round-robin": Case("llama", "fp32", {"stage": 2, "round_robin_gradients": True}, dp=3),
    "stage2-aligned": Case("gpt", "bf16", {"stage": 2, "parameter_alignment": True}, tp=2, dp=2),
    "stage3": Case("gpt", "fp32", SMALL_SUB_GROUPS, dp=3),
    "stage3-fp16-tp": Case("llama", "fp16", {"stage": 3}, tp=2, dp=2),
    "stage3-frozen": Case("gpt", "fp32", {"stage": 3}, dp=3, frozen="position_embedding.weight"),
    "stage0": Case("gpt", "fp32", {"stage": 0}, tp=2),
}


class Scheduler:
    """A constant rate, saved under Megatron's keys."""

    def __init__(self) -> None:
        self.samples = 0

    def step(self, **_: Any) -> None:
        self.samples += BATCH

    def state_dict(self) -> dict[str, Any]:
        lengths = {"warmup_steps": 0, "decay_steps": LAST_STEP * BATCH, "num_steps": self.samples}
        return lengths | {"max_lr": RATE, "min_lr": 0.0, "decay_style": "constant"}


def arguments(case: Case) -> Namespace:
    sizes = {"num_layers": 2, "hidden_size": 8, "ffn_hidden_size": 10, "num_attention_heads": 2, "kv_channels": 4}
    sizes |= {"padded_vocab_size": VOCABULARY, "max_position_embeddings": LENGTH, "seq_length": LENGTH}
    maths = {"layernorm_epsilon": 1e-5, "bias_gelu_fusion": True, "hidden_dropout": 0.0, "attention_dropout": 0.0}
    run = {"optimizer": "adam", "adam_beta1": 0.9, "adam_beta2": 0.95, "adam_eps": 1e-5, "weight_decay": 0.1}
    run |= {"clip_grad": 0.0, "lr": RATE, "seed": 7, "global_batch_size": BATCH, "train_iters": LAST_STEP}
    run |= {"fp16": case.precision == "fp16", "bf16": case.precision == "bf16", "params_dtype": DTYPES[case.precision]}
    layout = {"tensor_model_parallel_size": case.tp, "pipeline_model_parallel_size": max(case.pp, 1)}
    layout |= {"data_parallel_size": case.dp, "consumed_train_samples": SAVED_AT * BATCH, "deepspeed": True}
    return Namespace(**sizes | maths | run | layout | MODELS[case.model])


def build_engine(case: Case, args: Namespace) -> tuple[Any, Any]:
    """Return DeepSpeed's engine and its grid of ranks."""
    topology = PipeModelDataParallelTopology(num_pp=max(case.pp, 1), num_mp=case.tp, num_dp=case.dp)
    grid = PipelineParallelGrid(topology)
    group = dist.new_subgroups_by_enumeration(topology.get_axis_comm_lists("model"))[0]
    if case.pp:
        layers = gpt.pipeline_layers(args, group)
        model = deepspeed.PipelineModule(
            layers, topology=topology, loss_fn=gpt.cross_entropy, partition_method="type:Block"
        )
    else:
        model = gpt.WholeModel(args, group)
    for label, parameter in gpt.labelled_parameters(model, args):
        parameter.tensor_model_parallel = gpt.split_axis(label) is not None
        seed = zlib.crc32(label.encode()) + (group.rank() if parameter.tensor_model_parallel else 0)
        values = 0.3 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(seed))
        parameter.data = (values + label.endswith("norm.weight")).to(args.params_dtype)
        parameter.requires_grad = label != case.frozen
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    matrices, vectors = [p for p in trained if p.ndim == 2], [p for p in trained if p.ndim == 1]
    half = len(matrices) // 2
    groups = [
        {"params": part} for part in ([matrices[:half], matrices[half:]] if case.model == "bloom" else [matrices])
    ]
    groups.append({"params": vectors, "weight_decay": 0.0})
    optimizer = torch.optim.AdamW(groups, RATE, (args.adam_beta1, args.adam_beta2), args.adam_eps, args.weight_decay)
    config = {"train_batch_size": BATCH, "train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0.0}
    config |= {"zero_optimization": case.zero, "bf16": {"enabled": args.bf16}, "steps_per_print": 100}
    config |= {"fp16": {"enabled": args.fp16, "initial_scale_power": 6, "loss_scale_window": 2, "hysteresis": 2}}
    engine = deepspeed.initialize(
        model=model, optimizer=optimizer, config=config | case.config, mpu=None if case.pp else grid
    )[0]
    engine.lr_scheduler = Scheduler()
    # Sending activations in parts needs Megatron's tuples, and changes no file.
    engine.is_pipe_partitioned = engine.is_grad_partitioned = False
    return engine, grid


def take_step(engine: Any, grid: Any, case: Case, samples: list[dict[str, Any]]) -> float:
    own = samples[grid.get_data_parallel_rank() :: case.dp]
    batches = [(torch.tensor([sample["tokens"]]), torch.tensor([sample["labels"]])) for sample in own]
    if case.pp:
        return float(engine.train_batch(iter(batches)))
    total = torch.zeros(())
    for batch in batches:
        loss = engine(*batch)
        total += loss.detach()
        engine.backward(loss)
        engine.step()
    dist.all_reduce(total)
    return float(total) / (BATCH * case.tp)


def whole_state(engine: Any, case: Case, args: Namespace, kinds: tuple[str, ...]) -> dict[str, torch.Tensor]:
    """Ask DeepSpeed for the master weights and these moments, and return them as anyshard's logical tensors."""
    if case.zero.get("round_robin_gradients"):
        # Its accessors are linked as if the parameters had not been shuffled, and so would return other ones.
        groups, engine.optimizer.bit16_groups = engine.optimizer.bit16_groups, engine.optimizer.round_robin_bit16_groups
        engine.optimizer._link_all_hp_params()
        engine.optimizer.bit16_groups = groups
    if getattr(engine.optimizer, "_hp_optimizer_states_linked", False):
        # Stages 1 and 2 link their accessors after the first group's first step, when the others have no state yet.
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    own = {}
    for label, parameter in gpt.labelled_parameters(engine.module, args):
        if label == case.frozen:
            with deepspeed.zero.GatheredParameters(parameter):
                own[label] = parameter.detach().clone()
        elif case.zero["stage"] == 0 and case.precision == "fp32":
            own[label] = parameter.detach()
            own |= {f"{kind}/{label}": engine.optimizer.state[parameter][kind] for kind in kinds}
        else:
            own[label] = safe_get_full_fp32_param(parameter).detach()
            own |= {f"{kind}/{label}": safe_get_full_optimizer_state(parameter, kind) for kind in kinds}
    ranks: list[Any] = [None] * case.processes
    dist.all_gather_object(ranks, own)
    state = {}
    for name in sorted({name for held in ranks for name in held}):
        # Tensor-parallel ranks are neighbours, and the first stage has the embedding that is in use.
        shards = [held[name] for held in ranks if name in held][: case.tp]
        kind, slash, label = name.rpartition("/")
        state |= {kind + slash + part: tensor for part, tensor in gpt.logical_tensors(label, shards, args).items()}
    return state


def write_case(case: Case, folder: Path, samples: list[dict[str, Any]]) -> None:
    args = arguments(case)
    engine, grid = build_engine(case, args)
    about: dict[str, Any] = {"writer": f"DeepSpeed {deepspeed.__version__}", "case": vars(case), "losses": []}
    for step in range(1, LAST_STEP + 1):
        loss = take_step(engine, grid, case, samples[(step - 1) * BATCH : step * BATCH])
        if step > SAVED_AT:
            about["losses"].append(loss)
        if step == SAVED_AT:
            client = {"args": args, "iteration": step, "checkpoint_version": 3.0}
            engine.save_checkpoint(str(folder / "ckpt"), client_state=client)
            saved = whole_state(engine, case, args, ("exp_avg", "exp_avg_sq"))
            saved = {name: tensor.clone() for name, tensor in saved.items()}
            inner = getattr(engine.optimizer, "optimizer", engine.optimizer)
            about["optimizer_steps"] = int(next(iter(inner.state.values()))["step"])
            about["loss_scale"] = engine.optimizer.loss_scaler.cur_scale if args.fp16 else None
    final = whole_state(engine, case, args, ())
    if dist.get_rank() > 0:
        return
    for script in folder.glob("ckpt/*.py"):
        script.unlink()
    if case.model != "bloom":
        (folder / "ckpt/latest_checkpointed_iteration.txt").write_text(str(SAVED_AT))
    # Flat and in the order of the names, since an entry for each tensor would be larger than its values.
    states = {"saved": saved} | ({"final": final} if case.precision == "fp32" else {})
    flat = {key: torch.cat([state[name].flatten() for name in sorted(state)]).numpy() for key, state in states.items()}
    np.savez(folder / "expected.npz", **flat)
    about["flags"] = DATA_FLAGS + ([] if case.precision == "fp32" else [f"--{case.precision}"])
    (folder / "about.json").write_text(json.dumps(about) + "\n")


def run_rank(rank: int, name: str, folder: Path, samples: list[dict[str, Any]], rendezvous: str) -> None:
    case = CASES[name]
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(case.processes))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=case.processes)
    # Its shared-memory collectives would be compiled first. Without them it uses gloo's.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    # It refuses float16 on a CPU without instructions for it, though PyTorch computes it on any.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.init_distributed("gloo")
    write_case(case, folder, samples)
    dist.barrier()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", help=f"default: {' '.join(CASES)}")
    options = parser.parse_args()
    show = [
        sys.executable,
        "-m",
        "anyshard",
        "data",
        "show",
        *DATA_FLAGS,
        "--samples",
        str(LAST_STEP * BATCH),
        "--json",
    ]
    samples = [json.loads(line) for line in subprocess.check_output(show, text=True).splitlines()]
    for name in options.cases or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            given = (name, Path(scratch, name), samples, f"{scratch}/rendezvous")
            torch.multiprocessing.start_processes(run_rank, given, CASES[name].processes, start_method="fork")
            print("wrote", shutil.make_archive(str(options.folder / name), "xztar", Path(scratch, name)), flush=True)


if __name__ == "__main__":
    main()
