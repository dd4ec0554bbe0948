"""Numerical algorithms on plain arrays, independent of exponential families."""
