"""Quicker ways to get the batches of a DataLoader, in its own order. The loader itself is never changed."""
