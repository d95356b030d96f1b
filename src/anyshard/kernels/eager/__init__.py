"""PyTorch's own operations, arranged for few passes over memory: a CPU's kernels, and what a GPU falls back to."""
