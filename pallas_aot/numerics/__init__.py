"""Input generation and output comparison for `doctor --run`, `verify --run` and `tune`, using only NumPy."""
