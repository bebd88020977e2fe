"""Recipes: each is a function from flat settings to a fiddle config, run with `python -m`."""
