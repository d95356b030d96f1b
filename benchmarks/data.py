"""Preprocessing beside the tokenizer alone, and the first batches of a huge dataset: python -m benchmarks.data TEXT."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from anyshard.cli.main import main as anyshard
from anyshard.config.data import DataConfig, TokenizerConfig
from anyshard.data.dataset import DataRequest, open_data
from anyshard.data.files.indexed import HEADER, MAGIC
from anyshard.data.text.tokenizer import load_tokenizer

DOCUMENT = 2000


def write_corpus(text: str, path: Path, megabytes: int) -> None:
    with path.open("w") as file:
        for number in range(megabytes * 1_000_000 // DOCUMENT):
            start = number * 1999 % (len(text) - DOCUMENT)
            print(json.dumps({"text": text[start : start + DOCUMENT]}), file=file)


def write_sparse(prefix: Path, tokens: int, length: int = 2000) -> None:
    count = tokens // length
    with prefix.with_suffix(".idx").open("wb") as file:
        file.write(HEADER.pack(MAGIC, 1, 8, count, count + 1))
        np.full(count, length, "<i4").tofile(file)
        for total, scale in ((count, 2 * length), (count + 1, 1)):
            for start in range(0, total, 1 << 20):
                (np.arange(start, min(start + (1 << 20), total), dtype="<i8") * scale).tofile(file)
    with prefix.with_suffix(".bin").open("wb") as file:
        file.truncate(2 * count * length)


def job(name: str, path: str, model: str) -> None:
    """Run one measurement in this process, and print its seconds, processor seconds and peak memory."""
    tokenizer = load_tokenizer(TokenizerConfig(tokenizer_model=model), {})
    if name == "tokenizer":
        from tokenizers import Tokenizer

        backend = Tokenizer.from_buffer(tokenizer.vocabulary.serialized())
        texts = [json.loads(line)["text"] for line in Path(path).read_text().splitlines()]
    began, busy = time.perf_counter(), time.process_time()
    if name == "tokenizer":
        for start in range(0, len(texts), 1000):
            backend.encode_batch(texts[start : start + 1000])
    elif name == "preprocess":
        anyshard(["preprocess", "--input", path, "--output-prefix", path, "--tokenizer-model", model, "--append-eod"])
    else:
        middle = int(name)
        data = open_data(DataConfig(data_path=(path,), split="98,2"), None, DataRequest(2048, 1, 50000))
        for number in range(middle, middle + 256):
            data.train[number]
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    print(json.dumps([time.perf_counter() - began, time.process_time() - busy, int(peak.split()[1]) / 1024]))


def measure(name: str, path: Path, model: str) -> list[float]:
    command = [sys.executable, "-m", "benchmarks.data", str(path), "--job", name, "--tokenizer", model]
    environment = {key: value for key, value in os.environ.items() if key != "TOKENIZERS_PARALLELISM"}
    output = subprocess.run(command, check=True, capture_output=True, text=True, env=environment).stdout
    return json.loads(output.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="a plain text file to cut documents from")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--megabytes", type=int, default=50)
    parser.add_argument("--job", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        return job(args.job, args.text, args.tokenizer)
    with tempfile.TemporaryDirectory() as name:
        folder, text = Path(name), Path(args.text).read_text()
        model = folder / "tokenizer"
        model.mkdir()
        for file, content in load_tokenizer(TokenizerConfig(tokenizer_model=args.tokenizer), {}).files().items():
            (model / file).write_bytes(content)
        load_tokenizer(TokenizerConfig(tokenizer_model=str(model)), {})  # Only the first load imports transformers.
        write_corpus(text, folder / "small.jsonl", args.megabytes // 10)
        write_corpus(text, folder / "large.jsonl", args.megabytes)
        small = measure("preprocess", folder / "small.jsonl", str(model))
        peer, ours = (measure(job, folder / "large.jsonl", str(model)) for job in ("tokenizer", "preprocess"))
        print(f"encode_batch {args.megabytes / peer[0]:.2f} MB/s, preprocess {args.megabytes / ours[0]:.2f} MB/s")
        print(f"ratio {peer[0] / ours[0]:.2f} by the clock, {peer[1] / ours[1]:.2f} by processor time")
        print(f"peak memory {ours[2]:.0f} MiB; {small[2]:.0f} MiB on a tenth of the input", flush=True)
        write_sparse(folder / "huge", 100_000_000_000)
        for title, number in (("first", 0), ("mid-run", 24_000_000)):
            seconds, _, memory = measure(str(number), folder / "huge", str(model))
            print(f"100 billion tokens, {title} batch of 256 x 2048: {seconds:.2f} s, {memory:.0f} MiB")
    return None


if __name__ == "__main__":
    main()
