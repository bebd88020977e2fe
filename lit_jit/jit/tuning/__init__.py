"""`tune=True`: times plans on the run's own steps, and keeps the fastest."""
