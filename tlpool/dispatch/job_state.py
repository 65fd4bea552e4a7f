"""What is known of one unfinished job, and the result that it adds up to."""

import functools
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from tlpool.adapter import load
from tlpool.cache import notes
from tlpool.cache.store import Cache
from tlpool.core.build_context import BuildContext
from tlpool.core.messages import Call, Code, KernelRequest, Outcome
from tlpool.core.request import Request, Usage
from tlpool.dispatch.destination import Destination
from tlpool.errors import JobsFailed
from tlpool.jobs import Job
from tlpool.results import Artifact, Result, Span, Status, headline

_PLAIN = BuildContext()


class JobFuture(Future[Result]):
    """Stays pending while its job runs, which is what lets `cancel()` stop a running job."""

    def __init__(self, job: Job, gpu: str) -> None:
        super().__init__()
        self.job, self.gpu = job, gpu

    def outcome(self) -> Result:
        """Like `result()`, but a cancelled job has a result too."""
        return (
            Result(job=self.job, gpu=self.gpu, status=Status.CANCELLED) if self.cancelled() else self.result()
        )


@dataclass(frozen=True, slots=True)
class KeyOutcome:
    """What became of a key."""

    status: Status
    error: str | None = None
    path: Path | None = None
    usage: Usage = field(default_factory=Usage)
    rejected: bool = False
    request: Request | None = None  # only if the cache cannot hold its note


@dataclass(frozen=True, slots=True)
class Submission:
    """What the jobs that were given in one call share."""

    destination: Destination
    # By key. Headers are left out, since the user may edit one meanwhile.
    contexts: dict[str, BuildContext] = field(default_factory=dict)

    def conflict(self, request: Request) -> str | None:
        own = (
            _PLAIN
            if request.context.is_plain
            else msgspec.structs.replace(request.context, headers={}, nvcc=None)
        )
        if reasons := own.differences(self.contexts.setdefault(request.key, own)):
            return (
                "Another job asks for the same key with other callbacks or compiler variables, "
                f"and a cache holds one binary for each key. They differ in {reasons[0].partition(':')[0]}."
            )
        return None


@dataclass(frozen=True, slots=True)
class _ArtifactRow:
    """An `KernelRequest` without its TIR, which must not stay in memory."""

    artifact: Artifact
    tuner: int | None
    at_import: bool


@dataclass(slots=True, eq=False)
class JobState:
    future: JobFuture
    call: Call
    code: Code | None
    timeout: float
    priority: int
    submission: Submission
    again: bool = False  # it waited for a build in another context
    failure: Outcome | None = None
    node: str | None = None
    log: str = ""
    seconds: dict[str, float] = field(default_factory=dict)
    spans: tuple[Span, ...] = ()
    lines: list[_ArtifactRow] = field(default_factory=list)
    endings: dict[str, KeyOutcome] = field(default_factory=dict)

    def charge(self, outcome: Outcome, node: str | None) -> None:
        self.node = node or self.node
        self.log += outcome.log
        self.spans += outcome.spans
        self.seconds = dict(Counter(self.seconds) + Counter(outcome.seconds))

    def restart(self) -> None:
        self.again, self.failure = False, None
        self.lines.clear()
        self.endings.clear()

    def note(self, asked: KernelRequest) -> None:
        artifact = Artifact(status=Status.FAILED, name="", error=asked.error, config=asked.config)
        if request := asked.request:
            described = ("name", "key", "params", "arch", "backend")
            artifact = replace(artifact, **{name: getattr(request, name) for name in described})
        self.lines.append(_ArtifactRow(artifact, asked.tuner, asked.at_import))

    def result(self, cache: Cache) -> Result:
        lines = [replace(line, artifact=self._ended(line.artifact, cache)) for line in self.lines]
        own = [line for line in lines if not line.at_import]
        log = self.log + "".join(
            f"Import-time kernel {line.artifact.name} was not built: {headline(line.artifact.error)}\n"
            for line in lines
            if line.at_import and not line.artifact.ok
        )
        # One good config excuses the others of its `@autotune` call.
        excused = {line.tuner for line in own if line.artifact.ok} - {None}
        bad = self.failure or next(
            (x.artifact for x in own if not x.artifact.ok and x.tuner not in excused), None
        )
        built = any(line.artifact.status is Status.BUILT for line in own)
        return Result(
            job=self.future.job,
            gpu=self.future.gpu,
            status=bad.status if bad else Status.BUILT if built else Status.CACHED,
            artifacts=tuple(line.artifact for line in own),
            error=bad.error if bad else None,
            log=log,
            node=self.node,
            seconds=self.seconds,
            _spans=self.spans,
        )

    def _ended(self, artifact: Artifact, cache: Cache) -> Artifact:
        if artifact.error or artifact.key is None:
            return artifact
        ending = self.endings[artifact.key]
        return replace(
            artifact,
            status=ending.status,
            error=ending.error,
            path=ending.path,
            _load=functools.partial(_load, cache, artifact.key, ending) if ending.path else None,
            _rejected=ending.rejected,
            **msgspec.structs.asdict(ending.usage),
        )


def _load(cache: Cache, key: str, ending: KeyOutcome) -> Any:
    note = notes.read(cache, key)
    request, path = note.request if note else ending.request, ending.path
    if request is None or path is None or not path.is_dir():
        raise JobsFailed(f"Kernel {key} is no longer in the cache {cache.root}. Submit its job again.")
    return load.load(request, path)
