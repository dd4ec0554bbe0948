"""Everything that depends on the internals of JAX, which no other package imports."""
