"""Divergences in float32 for a family whose ψ is a logsumexp, such as the categorical.

``dispatch.py`` is the entry point. The other files hold kernels for one pair of logits, which are
never differentiated.
"""
