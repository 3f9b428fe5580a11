"""`replace_torch_xla_kernels`: serves torch_xla's bundled kernels from a registry."""
