"""Plain data and its files: requests, messages, recordings, GPU profiles and build contexts."""
