"""Faster stand-ins for some of torch's CPU kernels. They need no compiler, and serve the backward pass too."""
