"""Settling and checking a run, before any weight is loaded."""
