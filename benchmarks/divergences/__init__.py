"""Divergences between far, close and saturated points, against closed forms."""
