"""Kernels of the special functions in log-partition functions, for arrays of one dtype.

``infogeo_jax.special`` is their public interface, which adds input conversion, broadcasting and
the float64 scope.
"""
