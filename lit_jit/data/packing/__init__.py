"""tokens -> rows -> steps -> batches."""
