"""anyshard beside its peers on one GPU: the same shapes, one contender after another."""
