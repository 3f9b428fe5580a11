"""Runs stored programs on this host's device, for `doctor --run` and `tune`."""
