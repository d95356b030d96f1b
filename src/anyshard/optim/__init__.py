"""The optimizers and their schedule."""
