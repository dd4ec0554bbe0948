"""Passes over the jaxpr of ψ, or of a formula that contains it."""
