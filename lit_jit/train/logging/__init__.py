"""The counts and speeds of a run, `metrics.csv` and its plot."""
