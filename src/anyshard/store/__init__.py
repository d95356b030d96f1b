"""Object stores, through fsspec. A local path stays a `Path`, and a URL becomes a `Url`. See docs/object-stores.md."""
