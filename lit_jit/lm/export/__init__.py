"""The trained model as folders that other programs open."""
