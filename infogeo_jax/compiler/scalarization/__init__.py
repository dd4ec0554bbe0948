"""Compilation of a batch of short vectors as a few long ones, which a CPU vectorizes."""
