"""Benchmarks against other libraries (the baselines). Run ``python -m benchmarks``."""
