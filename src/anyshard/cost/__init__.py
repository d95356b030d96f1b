"""The figures of layers and machines, and balancing stages by them."""
