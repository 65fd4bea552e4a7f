"""What `check`, `doctor` and the cache commands do."""
