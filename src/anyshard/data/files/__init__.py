"""Files on disk: finding them, reading their records, and the cache."""
