"""From submitted jobs to results: the scheduler, and the thread that acts on it."""
