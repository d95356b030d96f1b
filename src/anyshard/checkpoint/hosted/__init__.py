"""The files of a model whose layers are those of `transformers`."""
