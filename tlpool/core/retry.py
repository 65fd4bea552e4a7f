"""The retry policy. Whatever tries something again takes its limit from here.

A kernel's own failure is reported and never retried: an error, a timeout, a segfault or a passed limit.
Work that was lost through no evident fault of its own is retried by the nearest part that outlived it.
"""

# For lost work: a task, a worker's start, a self-test, a copy to a node.
ATTEMPTS = 4
# A failure that may or may not be the work's own is believed once it has come this often: the scheduler
# starts to isolate a task, a worker gives up on importing TileLang, and tuning on a GPU or on a set-up.
BELIEVED_AFTER = 2
# Seconds between the attempts of a task that met a full scratch disk, which others fill on and off.
DISK_PAUSES = tuple(2**attempt for attempt in range(ATTEMPTS - 1))


class RetryableError(Exception):
    """A process was lost, and the task may not be to blame."""
