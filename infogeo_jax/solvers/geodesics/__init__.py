"""Solvers for the geodesics of the α-connections.

``refinement`` solves the boundary value problem, between two points. ``shooting`` solves the
initial value problem, from a point and a velocity.
"""
