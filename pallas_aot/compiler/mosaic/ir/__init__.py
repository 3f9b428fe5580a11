"""The IR nodes of a payload, their decoder, and utilities for jaxlib's MLIR bindings."""
