"""A user's functions: sending them to a worker, and running them there."""
