"""Where workers and GPUs are: on this machine, or on a Ray cluster."""
