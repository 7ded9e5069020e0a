"""Emulated guests, the outside witness, workloads and benchmarks."""
