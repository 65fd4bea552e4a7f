"""Listing, verifying, pruning and bundling a whole cache."""
