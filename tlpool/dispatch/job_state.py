"""What is known of one unfinished job, and the result that it adds up to."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from tlpool.cache import notes
from tlpool.cache.store import Cache
from tlpool.core.build_context import BuildContext
from tlpool.core.messages import WARNING_MARK, Call, Code, KernelRequest, Outcome, Upload
from tlpool.core.recording import Recorded
from tlpool.core.request import Request, Usage
from tlpool.dispatch.destination import Destination
from tlpool.errors import JobsFailed
from tlpool.jobs import Job
from tlpool.results import Artifact, Result, Span, Status, headline

if TYPE_CHECKING:
    from tlpool.cache.remote.tier import Remote

_PLAIN = BuildContext()


class JobFuture(Future[Result]):
    """Stays pending while its job runs, which is what lets `cancel()` stop a running job."""

    def __init__(self, job: Job, gpu: str, on_result: Callable[[Result], None] | None = None) -> None:
        super().__init__()
        self.job, self.gpu, self._on_result = job, gpu, on_result

    def set_result(self, result: Result) -> None:
        if self._on_result:
            self._on_result(result)  # before any waiter has it
            self._on_result = None
        super().set_result(result)

    def __str__(self) -> str:
        return f"{self.job} for {self.gpu}"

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
    entries: tuple[str, ...] = ()  # its paths within a cache, one for each of its keys
    compile_remains: bool = False
    uploaded: Upload | None = None  # by the node that built it


@dataclass(frozen=True, slots=True)
class Submission:
    """What the jobs that were given in one call share."""

    cache: Cache
    destination: Destination
    skips_builds: bool = False  # each request is then only noted in the cache, and counts as cached
    remote: "Remote | None" = None
    id: int = field(default_factory=itertools.count().__next__)
    # By key. Headers are left out, since the user may edit one meanwhile.
    contexts: dict[str, BuildContext] = field(default_factory=dict)
    carried: dict[tuple[str, str], str] = field(default_factory=dict)  # digests, by key and header

    def carried_conflict(self, key: str, carried: Mapping[str, str]) -> str | None:
        for path, digest in carried.items():
            if self.carried.setdefault((key, path), digest) != digest:
                return (
                    f"The kernel was also recorded with another version of the header {path}, and a cache "
                    "holds one binary for each key. Record it again for each GPU type, into each file."
                )
        return None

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
    """A `KernelRequest` without its TIR, which must not stay in memory."""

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
    on_trace: Callable[[str], None] | None = None  # takes the job's lines for the debug log
    again: bool = False  # it waited for a build in another context, under another key, or into another cache
    failure: Outcome | None = None
    node: str | None = None
    log: str = ""
    seconds: dict[str, float] = field(default_factory=dict)
    spans: tuple[Span, ...] = ()
    rows: list[_ArtifactRow] = field(default_factory=list)
    outcomes: dict[str, KeyOutcome] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()

    @property
    def recorded(self) -> Recorded | None:
        return kernel if isinstance(kernel := self.future.job.kernel, Recorded) else None

    def trace(self, text: str, *args: object) -> None:
        if self.on_trace:
            self.on_trace(text % args)

    def charge(self, outcome: Outcome, node: str | None) -> None:
        self.node = node or self.node
        self.log += outcome.log
        self.spans += outcome.spans
        self.seconds = dict(Counter(self.seconds) + Counter(outcome.seconds))
        lines = (line for line in outcome.log.splitlines() if line.startswith(WARNING_MARK))
        self.warnings += tuple(line.removeprefix(WARNING_MARK) for line in lines)

    def warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings += (warning,)
            self.log += f"{warning}\n"

    def restart(self) -> None:
        self.again, self.failure = False, None
        self.rows.clear()
        self.outcomes.clear()

    def elaborated(
        self, outcome: Outcome, node: str | None, asked: Iterable[KernelRequest], warnings: Iterable[str]
    ) -> None:
        self.charge(outcome, node)
        self.failure = None if outcome.status.ok else outcome
        for warning in warnings:
            self.warn(warning)
        for each in asked:
            described = ("name", "key", "params", "arch", "backend") if each.request else ()
            known: dict[str, Any] = {"name": ""} | {name: getattr(each.request, name) for name in described}
            artifact = Artifact(status=Status.FAILED, error=each.error, config=each.config, **known)
            self.rows.append(_ArtifactRow(artifact, each.tuner, each.at_import))

    def result(self) -> Result:
        rows = [replace(row, artifact=self._ended(row.artifact, self.submission.cache)) for row in self.rows]
        own = [row for row in rows if not row.at_import]
        for artifact in (row.artifact for row in rows if row.at_import and not row.artifact.ok):
            self.warn(f"Import-time kernel {artifact.name} was not built: {headline(artifact.error)}")
        # One good config excuses the others of its `@autotune` call.
        excused = {row.tuner for row in own if row.artifact.ok} - {None}
        bad = self.failure or next(
            (x.artifact for x in own if not x.artifact.ok and x.tuner not in excused), None
        )
        built = any(row.artifact.status is Status.BUILT for row in own)
        return Result(
            job=self.future.job,
            gpu=self.future.gpu,
            status=bad.status if bad else Status.BUILT if built else Status.CACHED,
            artifacts=tuple(row.artifact for row in own),
            error=bad.error if bad else None,
            log=self.log,
            node=self.node,
            seconds=self.seconds,
            _spans=self.spans,
        )

    def _ended(self, artifact: Artifact, cache: Cache) -> Artifact:
        if artifact.error or artifact.key is None:
            return artifact
        outcome = self.outcomes[artifact.key]
        if outcome.compile_remains:
            self.warn(
                f"A compile remains for the CuTeDSL kernel {artifact.name} on {self.future.gpu}: "
                "its entry has no cubin, so its first launch makes one."
            )
        return replace(
            artifact,
            status=outcome.status,
            error=outcome.error,
            path=outcome.path,
            _load=partial(_load, cache, artifact.key, outcome.path, outcome.request)
            if outcome.path
            else None,
            _rejected=outcome.rejected,
            **msgspec.structs.asdict(outcome.usage),
        )


def _load(cache: Cache, key: str, path: Path, request: Request | None = None) -> Any:
    """Pickled results hold this call, so its name and its first arguments stay."""
    if note := notes.read(Cache(cache.roots), key):
        request = note.request
    if request is None or not path.is_dir():
        raise JobsFailed(f"Kernel {key} is no longer in the cache {cache.root}. Submit its job again.")
    from tlpool.adapter import keys  # which imports TileLang

    return keys.load(request, path)
