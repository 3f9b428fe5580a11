"""The transforms of a kernel: `padded`, `sharded` and `in_place`."""
