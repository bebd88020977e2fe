"""Attention over packed rows: who sees whom, the kernels, and the choice among them."""
