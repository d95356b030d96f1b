#!/bin/sh
# GRPO teaches SmolLM2-135M-Instruct to solve word problems with a calculator. Usage: run.sh [FOLDER [FLAGS]]
set -eu
here=$(dirname "$0")
out=${1:-runs/calculator}
[ $# -eq 0 ] || shift

python "$here/make_prompts.py" "$out"
anyshard rl --config "$here/calculator.yaml" --environment "$here/calculator.py:Calculator" \
    --data-path "$out/train.jsonl" --valid-data-path "$out/valid.jsonl" \
    --save "$out/checkpoints" --metrics-file "$out/metrics.jsonl" "$@"
