"""Adapters that implement functions of torch, torch_xla and Transformers with the stock kernels of a registry."""
