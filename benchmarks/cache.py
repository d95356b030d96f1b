"""Measure the cache of eight samples of a long prompt, against the dense cache of an earlier commit.

python -m benchmarks.cache [--prompt 2048] [--new-tokens 128] [--against COMMIT]

Each version generates in a process of its own. Its figure is the memory of all tensors that are alive at the last
token and were not before the call. So it includes room that a cache has reserved and not used.
"""

import argparse
import gc
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch

import anyshard

ROOT = Path(__file__).parents[1]
SAMPLES = 8
SIZES = {"num_hidden_layers": 4, "hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}


def tensor_bytes() -> int:
    with warnings.catch_warnings(action="ignore"):
        tensors = [each for each in gc.get_objects() if isinstance(each, torch.Tensor) and not each.is_mkldnn]
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())


def cache_bytes(model: str, prompt: int, new_tokens: int) -> int:
    drawn, held = 0, 0

    def on_token(index: int, token: int) -> None:
        nonlocal drawn, held
        drawn += 1
        if drawn == SAMPLES * new_tokens:
            held = tensor_bytes()

    with anyshard.Generator.from_flags({"hf_model": model, "device": "cpu"}) as generator:
        # Whatever the generator keeps beside its weights, such as their packed copy, is made here.
        generator.generate([anyshard.Request([1])], anyshard.Sampling(32))
        gc.collect()
        before, tokens = tensor_bytes(), [place * 7 % 100 for place in range(prompt)]
        requests = [anyshard.Request(tokens, seed) for seed in range(SAMPLES)]
        generator.generate(requests, anyshard.Sampling(new_tokens), on_token)
    return held - before


def measured_with(source: Path, model: Path, prompt: int, new_tokens: int) -> int:
    code = f"from benchmarks.cache import cache_bytes; print(cache_bytes({str(model)!r}, {prompt}, {new_tokens}))"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(source), str(ROOT)])}
    return int(subprocess.check_output([sys.executable, "-c", code], env=environment))


def main() -> None:
    import transformers

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompt", type=int, default=2048, help="its tokens")
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--against", default="f0085cf", help="a commit of this checkout; default: %(default)s")
    arguments = parser.parse_args()
    lengths = arguments.prompt, arguments.new_tokens
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", arguments.against, "src"])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        sizes = SIZES | {"vocab_size": 100, "intermediate_size": 256, "max_position_embeddings": sum(lengths) + 33}
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).save_pretrained(folder / "model")
        ours, theirs = (measured_with(root / "src", folder / "model", *lengths) for root in (ROOT, folder))
    print(
        f"{SAMPLES} samples of {lengths[0]} + {lengths[1]} tokens   now {ours / 2**20:.1f} MiB   "
        f"at {arguments.against} {theirs / 2**20:.1f} MiB   {ours / theirs:.2f}x"
    )


if __name__ == "__main__":
    main()
