"""The code of worker processes, whose interpreter may have JAX or jaxlib and no other package."""
