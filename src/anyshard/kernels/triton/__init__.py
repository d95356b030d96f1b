"""Triton kernels. They compile at their first launch, or run on a CPU under TRITON_INTERPRET=1."""
