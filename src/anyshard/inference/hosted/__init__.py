"""Generation with a class of `transformers`."""
