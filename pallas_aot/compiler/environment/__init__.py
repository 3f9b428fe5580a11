"""Finds or installs the Python environment that has JAX."""
