"""Adaptive quadrature over intervals, the nonnegative integers and line segments."""
