"""The kinds of sublayer, each with its tensors, costs, cache and forward pass."""
