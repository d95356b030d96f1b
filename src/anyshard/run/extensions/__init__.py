"""Fitting users' extensions into a run, and refusing those whose results would depend on the layout."""
