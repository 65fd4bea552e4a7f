"""The dispatcher's longer lines in the debug log."""

import functools

from tlpool.cache.lookup import Finding, Lookup
from tlpool.core import debug_log
from tlpool.core.request import Request
from tlpool.dispatch.job_state import JobState, KeyOutcome
from tlpool.fleet.interface import WorkerLeft, WorkerOffer
from tlpool.results import Result, headline

_lookup_in = functools.lru_cache(1)(Lookup)  # each reads a cache's notes once


def offer(event: WorkerOffer, is_new: bool) -> None:
    tell, verb = (debug_log.info, "joins") if is_new else (debug_log.debug, "goes on")
    gpus = ", ".join(sorted(event.gpus)) or "no GPU type"
    tell("worker %s on %s %s with %s cores, for %s", event.worker, event.node, verb, event.cores, gpus)


def departure(event: WorkerLeft, tasks: int) -> None:
    held = f". The tasks that it held are tried again: {tasks:,}" * bool(tasks)
    debug_log.info("worker %s leaves: %s%s", event.worker, event.reason, held)


def lookup(state: JobState, request: Request, is_building: bool) -> None:
    """Before the pool's own look, which moves a damaged entry aside."""
    if state.on_trace and is_building:
        state.trace("asks for %s, which another job is building", request)
    elif state.on_trace and not state.submission.skips_builds:
        try:
            finding = _lookup_in(state.submission.cache).of(request)
        except Exception as error:  # the log must not fail a job
            finding = Finding("failed", (f"It could not be looked up for the log: {error!r}",))
        state.trace("asks for %s: %s. %s", request, finding.status, " ".join(finding.reasons))


def build(state: JobState, key: str, outcome: KeyOutcome) -> None:
    if state.on_trace:
        uploaded = ", and its node has uploaded it" * bool(outcome.uploaded)
        state.trace(
            "%s %s: %s%s", outcome.status, key[:12], outcome.path or headline(outcome.error), uploaded
        )


def result(state: JobState, ended: Result) -> None:
    if state.on_trace:
        phases = ", ".join(f"{phase} {seconds:.2f} s" for phase, seconds in ended.seconds.items())
        state.trace("ends as %s%s. %s", ended.status, f" ({phases})" * bool(phases), headline(ended.error))
