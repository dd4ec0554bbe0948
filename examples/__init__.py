"""Short example applications of the library. Run one with ``python -m examples.NAME``."""
