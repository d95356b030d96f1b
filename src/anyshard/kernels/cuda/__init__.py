"""Calls to the libraries that come with PyTorch's CUDA build: cuBLAS, cuDNN and FlashAttention."""
