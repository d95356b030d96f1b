"""What users add to a run: the classes that they write, loading them, and containing their mistakes."""
