"""Autotuning for `pallas-aot tune`: benchmarks candidates on the local device, and selects the fastest correct one."""
