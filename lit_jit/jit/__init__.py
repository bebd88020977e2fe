"""The callback. It knows nothing of the rest of the package."""
