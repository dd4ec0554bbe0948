"""The remainder of a function's first-order expansion, from one rule for each primitive."""
