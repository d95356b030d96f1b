"""Splits, blends and the order of the samples."""
