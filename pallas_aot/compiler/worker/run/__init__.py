"""The run check of `verify --run`: executing stored programs on the CPU, and judging their faults and values."""
