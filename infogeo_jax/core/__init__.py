"""Families, statuses, and the wrapper that batches, validates and compiles every function."""
