hf-model: HuggingFaceTB/SmolLM2-135M-Instruct
algorithm: grpo
kl-coef: 0
no-reference: true

max-turns: 2
max-new-tokens: 14
global-batch-size: 6
samples-per-prompt: 8
train-iters: 16
lr: 2.0e-5
lr-warmup-iters: 2
weight-decay: 0

log-interval: 4
