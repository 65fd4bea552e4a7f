"""Errors that a program would not meet on a GPU. One that catches such an error takes another path."""

from collections.abc import Callable

errors: list[str] = []
on_error: Callable[[str], None] | None = None


def note(error: str) -> str:
    errors.append(error)
    if on_error:
        on_error(error)
    return error


def caught() -> str | None:
    """Why a job that has ended well may still have missed kernels."""
    if not errors:
        return None
    cause = "The job caught an error that it would not meet on a GPU, so it may have skipped kernels."
    return f"{cause} {errors[0]}"
