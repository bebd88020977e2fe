"""The comparison with eager code, and the two occasions for it: `verify=True`, and a plan's comparison."""
