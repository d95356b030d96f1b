"""Models whose layers are those of a class of `transformers`."""
