"""python -m benchmarks.speed [PART...] prints a Markdown table of anyshard beside its peers."""

import argparse
import dataclasses
import json
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import anyshard
from anyshard.checkpoint.huggingface.read import huggingface_assets
from anyshard.kernels.eager.products import cpu_lacks
from anyshard.model.tensors import count_parameters
from anyshard.model.transformer import Transformer
from anyshard.run.plan import plan_data
from benchmarks.placing import placed_weights
from benchmarks.speed import checkpoints, ours, peers
from benchmarks.speed.turns import Contender, Result, race

MODELS = ["HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"]
GIB = 2**30
STATE_BYTES = 16
"""Of a parameter in float32: its weight, gradient and two moments."""
Rows = Iterator[tuple[str, str, str, str]]
"""What was compared, our figure, the peer's, and the ratio."""


def flags_for(model: str, batch: int = 4, length: int = 256) -> dict[str, Any]:
    sizes = {"seq_length": length, "global_batch_size": batch, "train_iters": 10_000}
    return {"hf_model": model, "mock_data": True, "lr": peers.LR, "quiet": True, **sizes}


def same_rows(flags: dict[str, Any], steps: int) -> list[list[int]]:
    samples = plan_data(anyshard.TrainConfig.from_dict(flags))[1].train
    rows = (samples[number].rows[0] for number in range(steps * flags["global_batch_size"]))
    return [[*row.tokens.tolist(), int(row.labels[-1])] for row in rows]


def loop(flags: dict[str, Any], variant: str, rounds: int, processes: int = 1) -> Contender:
    args = flags["hf_model"], same_rows(flags, rounds + 1), flags["global_batch_size"], variant
    return Contender(variant, peers.transformers_loop, args, processes)


def versus(title: str, own: Result, peer: Result, unit: str = "tokens/s") -> tuple[str, str, str, str]:
    digits = 0 if own.rate > 50 else 2
    return title, f"{own.rate:.{digits}f} {unit}", f"{peer.rate:.{digits}f}", f"{own.speedup_over(peer):.2f}x"


def memory_versus(title: str, own: float, peer: float) -> tuple[str, str, str, str]:
    return title, f"{own / GIB:.2f} GiB", f"{peer / GIB:.2f}", f"{own / peer:.2f}x"


def dense(model: str, options: argparse.Namespace) -> Rows:
    flags, variants = flags_for(model), ["eager"] + ["compile"] * (not options.no_compile)
    contenders = [Contender(route, ours.multiplying, (route,)) for route in ("mm", "chosen")]
    contenders += [Contender("ours", ours.training, (flags,)), *(loop(flags, v, options.rounds) for v in variants)]
    results = race(contenders, options.rounds)
    own, eager = results["ours"], results["eager"]
    for variant in variants:
        yield versus(f"Dense, `transformers` {variant}", own, results[variant])
    yield memory_versus("Peak memory, `transformers` eager", own.peak_bytes[0], eager.peak_bytes[0])
    flops, peak = (
        Transformer(huggingface_assets(model)[0], 256).flops_per_token,
        max(results["mm"], results["chosen"], key=lambda r: r.rate),
    )
    share = own.speedup_over(peak) * flops
    yield "Matrix-multiply peak", f"{own.rate * flops / 1e9:.0f} GFLOP/s", f"{peak.rate / 1e9:.0f}", f"{share:.0%}"


def experts(model: str, options: argparse.Namespace) -> Rows:
    """`batched_mm` is left out: it copies an expert's weights for each token, 9 GiB a layer."""
    settings = [("eager", "eager"), ("eager", "grouped_mm")] + [("compile", "grouped_mm")] * (not options.no_compile)
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        peers.save_mixture(folder, model)
        flags = flags_for(folder) | {"tokenizer_type": "NullTokenizer", "vocab_size": 32767}
        contenders = [Contender("ours", ours.training, (flags,))]
        for variant, implementation in settings:
            peer = loop(flags, variant, options.rounds)
            name = f"`{implementation}` experts" + ", compiled" * (variant == "compile")
            contenders.append(dataclasses.replace(peer, name=name, args=(*peer.args, implementation)))
        results = race(contenders, options.rounds)
    own = results.pop("ours")
    for name, peer in results.items():
        yield versus(f"Mixture, `transformers` with {name}", own, peer)
    leanest = min(peer.peak_bytes[0] for peer in results.values())
    yield memory_versus("Peak memory, the leanest of those", own.peak_bytes[0], leanest)


def bf16(model: str, options: argparse.Namespace) -> Rows:
    if cpu_lacks(torch.bfloat16):
        yield "bf16", "skipped: this processor has no bfloat16 products", "", ""
        return
    flags = flags_for(model) | {"bf16": True}
    results = race(
        [Contender("ours", ours.training, (flags,)), loop(flags, "autocast", options.rounds)], options.rounds
    )
    yield versus("bf16, `transformers` autocast", results["ours"], results["autocast"])


def gsm8k_pairs(model: str, data: str, **more: Any) -> Contender:
    pairs = {"mock_data": False, "data_path": data, "input_key": "question", "target_key": "answer"}
    return Contender("ours", ours.training, (flags_for(model, 2, 512) | pairs | more, True))


def sft(model: str, options: argparse.Namespace) -> Rows:
    if not options.gsm8k:
        yield "GSM8K", "skipped: give --gsm8k FILE", "", ""
        return
    data = str(Path(options.gsm8k).resolve())
    contenders = [gsm8k_pairs(model, data)]
    for name, packing in (("as it comes", False), ("with packing", True)):
        contenders.append(Contender(name, peers.trl_sft, (model, data, packing, 512, 2)))
    results = race(contenders, options.rounds)
    for contender in contenders[1:]:
        yield versus(f"GSM8K, TRL {contender.name}", results["ours"], results[contender.name], "examples/s")


def hosted(model: str, options: argparse.Namespace) -> Rows:
    """Both sides run the same class of transformers."""
    if not options.gsm8k:
        yield "GSM8K, `--model-impl transformers`", "skipped: give --gsm8k FILE", "", ""
        return
    data = str(Path(options.gsm8k).resolve())
    trl = Contender("TRL", peers.trl_sft, (model, data, True, 512, 2))
    own, peer = race([gsm8k_pairs(model, data, model_impl="transformers"), trl], options.rounds).values()
    yield versus("GSM8K, `--model-impl transformers`, TRL with packing", own, peer, "examples/s")
    yield memory_versus("Peak memory, TRL with packing", own.peak_bytes[0], peer.peak_bytes[0])


def replicas(model: str, options: argparse.Namespace) -> Rows:
    flags = flags_for(model) | {"use_distributed_optimizer": True}
    others = {name: loop(flags, name.lower(), options.rounds, 2) for name in ("DDP", "FSDP2")}
    others["DeepSpeed ZeRO-1"] = Contender("zero", peers.deepspeed_zero1, others["DDP"].args[:3], 2)
    # One peer at a time, since all four pairs of processes would not fit in memory.
    for name, peer in others.items():
        results = race([Contender("ours", ours.training, (flags,), 2), peer], options.rounds)
        yield versus(f"Two replicas, {name}", results["ours"], results[peer.name])


def split(model: str, options: argparse.Namespace) -> Rows:
    architecture = huggingface_assets(model)[0]
    pipeline = {"pp": 2, "micro_batch_size": 1}
    for name, batch, layout in (("TP 2", 4, {"tp": 2}), ("PP 2", 8, pipeline)):
        flags = flags_for(model, batch)
        contenders = [Contender("one", ours.training, (flags,)), Contender("two", ours.training, (flags | layout,), 2)]
        if layout is pipeline:
            contenders.append(
                Contender("other", ours.training, (flags | layout | {"pipeline_schedule": "zero-bubble"},), 2)
            )
        one, two, *others = race(contenders, options.rounds).values()
        yield versus(f"{name}, our single process", two, one)
        yield from (versus(f"{name}, zero-bubble, our single process", other, one) for other in others)
        grid = Transformer(architecture, 256).layout(anyshard.TrainConfig.from_dict(layout).parallel, 2)
        for rank, peak in enumerate(two.peak_bytes):
            held = sum(place.box.numel for place in placed_weights(architecture, grid) if place.rank == rank)
            due = (one.peak_bytes[0] - one.idle_bytes) * held / count_parameters(architecture)
            yield memory_versus(f"{name}, rank {rank}'s memory, its share", peak - two.idle_bytes, due)


def sharded(model: str, options: argparse.Namespace) -> Rows:
    flags, architecture = flags_for(model), huggingface_assets(model)[0]
    zero3 = Contender("ours", ours.training, (flags | {"fsdp": True},), 2)
    for title, variant in (("FSDP2", "fsdp2-reshard"), ("FSDP2 that keeps the weights gathered", "fsdp2")):
        own, peer = race([zero3, loop(flags, variant, options.rounds, 2)], options.rounds).values()
        yield versus(f"ZeRO-3, {title}", own, peer)
        yield memory_versus(f"ZeRO-3 peak memory, {title}", max(own.peak_bytes), max(peer.peak_bytes))
    parameters, layers = count_parameters(architecture), architecture.num_layers
    block = parameters - count_parameters(dataclasses.replace(architecture, num_layers=layers - 1))
    # A gathered block has weights and gradients.
    due = STATE_BYTES * parameters / 2 + 2 * 8 * block + activation_bytes(flags_for(model, 2), 1)
    yield memory_versus("ZeRO-3 memory, share + 2 blocks + activations", max(own.peak_bytes) - own.idle_bytes, due)


def activation_bytes(flags: dict[str, Any], processes: int) -> float:
    """Return what an unsharded rank takes beyond its idle memory and its state."""
    result = race([Contender("ours", ours.training, (flags,), processes)], rounds=1)["ours"]
    state = STATE_BYTES * count_parameters(huggingface_assets(flags["hf_model"])[0])
    return max(result.peak_bytes) - result.idle_bytes - state


def context(model: str, options: argparse.Namespace) -> Rows:
    length = min(4096, huggingface_assets(model)[0].max_positions)
    flags = flags_for(model, 4096 // length, length) | {"micro_batch_size": 4096 // length}
    shared = flags | {"cp": 2}
    yield memory_versus("CP 2 activations, our single process", activation_bytes(shared, 2), activation_bytes(flags, 1))
    contenders = [Contender("two", ours.training, (shared,), 2), Contender("one", ours.training, (flags,))]
    yield versus("CP 2, our single process", *race(contenders, options.rounds).values())


def bitwise(model: str, options: argparse.Namespace) -> Rows:
    flags = flags_for(model, 16) | {"micro_batch_size": 4, "threads": 1}
    for name, layout in (("ZeRO-1", {"use_distributed_optimizer": True}), ("ZeRO-3", {"fsdp": True})):
        sides = [Contender(str(on), ours.training, (flags | layout | {"bitwise": on},), 2) for on in (True, False)]
        exact, plain = race(sides, options.rounds).values()
        yield versus(f"`--bitwise` at {name}, ourselves without", exact, plain)
        yield memory_versus(f"`--bitwise` at {name}: memory", max(exact.peak_bytes), max(plain.peak_bytes))


def saving(model: str, options: argparse.Namespace) -> Rows:
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        seconds = anyshard.spawn(checkpoints.measure, 2, flags_for(model, 2, 16), Path(folder), options.rounds)[0]
    for name, (own, peer) in seconds.items():
        ratio = f"{own / peer:.2f}x as long" if name == "stall" else f"{peer / own:.2f}x"
        yield f"Checkpoint {name}, `torch.distributed.checkpoint`", f"{own:.2f} s", f"{peer:.2f}", ratio


def flat(model: str, options: argparse.Namespace) -> Rows:
    """A small model with the real one's tokenizer, on pairs of many lengths, so that a leak would stand out."""
    if model != options.models[0]:
        return
    small = {"num_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "tokenizer_model": model, "hf_model": None}
    draw, contenders = random.Random(0), []
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        for name, pairs, steps in (("plain", 20_000, 40), ("steps", 20_000, 400), ("data", 200_000, 40)):
            records = (
                {"prompt": "ask " * draw.randint(5, 99), "completion": "so " * draw.randint(1, 9)} for _ in range(pairs)
            )
            (path := Path(folder, f"{name}.jsonl")).write_text("".join(json.dumps(record) + "\n" for record in records))
            flags = flags_for(model) | small | {"mock_data": False, "data_path": path, "data_cache_path": folder}
            plan_data(anyshard.TrainConfig.from_dict(flags))
            contenders.append(Contender(name, ours.training_after, (flags, steps)))
        results = race(contenders, rounds=40)
    plain = results.pop("plain")
    for name, result in results.items():
        yield versus(f"Ten times the {name}, ourselves", result, plain)
        yield memory_versus(f"Ten times the {name}: memory", result.peak_bytes[0], plain.peak_bytes[0])


def main() -> None:
    parts = {
        part.__name__: part
        for part in (dense, experts, bf16, sft, hosted, replicas, split, sharded, context, bitwise, saving, flat)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"Any of {', '.join(parts)}. Default: all.")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-compile", action="store_true", help="Leave out torch.compile, which takes minutes.")
    parser.add_argument("--gsm8k", help="GSM8K's train.jsonl, from github.com/openai/grade-school-math.")
    parser.add_argument("--scratch", help="A folder on the disk to measure. Default: the temporary folder.")
    options = parser.parse_args()
    print("| Model | Work, peer | anyshard | Peer | Ratio |\n|---|---|---|---|---|")
    for name in options.parts or parts:
        for model in peers.MIXTURES if name == "experts" else options.models:
            for row in parts[name](model, options):
                print("| " + " | ".join([model.split("/")[-1], *row]) + " |", flush=True)


if __name__ == "__main__":
    main()
