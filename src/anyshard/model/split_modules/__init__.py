"""Tensor parallelism for any nn.Module, from a map of names to the dimensions that ranks split."""
