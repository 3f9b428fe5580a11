"""Runs each step in a fork, and tracks the files that kernel code depends on."""
