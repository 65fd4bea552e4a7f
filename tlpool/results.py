"""What comes back: an artifact per kernel, a result per job, a report per run."""

import enum
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from tlpool.errors import JobsFailed
from tlpool.jobs import Job
from tlpool.wording import counted, tally

PULL_PHASE = "pull"  # among the seconds of a job that got a kernel from the remote
CUTEDSL_CUBIN = "kernel.cubin"


class Param(msgspec.Struct, frozen=True):
    """A kernel's parameter. A symbolic dimension is its name; a scalar has the shape ()."""

    dtype: str
    shape: tuple[int | str, ...]


class Status(enum.StrEnum):
    BUILT = "built"
    CACHED = "cached"
    FAILED = "failed"
    TIMEOUT = "timeout"
    CRASHED = "crashed"
    CANCELLED = "cancelled"

    @property
    def ok(self) -> bool:
        return self in (Status.BUILT, Status.CACHED)


class Span(NamedTuple):
    """A stretch of one core's time, by its node's clock."""

    phase: str
    node: str
    core: int
    start: float
    end: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Artifact:
    """One kernel of a job. `path` is its cache entry, or None if it was not built."""

    status: Status
    name: str
    error: str | None = None
    key: str | None = None
    path: Path | None = None
    params: tuple[Param, ...] = ()
    arch: str | None = None  # what it was compiled for, which a kernel may fix itself
    backend: str | None = None
    config: str | None = None  # which `@autotune` config this is
    registers: int | None = None
    shared_memory: int | None = None
    spills: int | None = None
    threads: int | None = None
    _load: Callable[[], Any] | None = field(default=None, repr=False, compare=False)
    _rejected: bool = field(default=False, repr=False, compare=False)  # by a compiler

    @property
    def ok(self) -> bool:
        return self.status.ok

    @property
    def source(self) -> str | None:
        """The device source, read from the entry."""
        return self._read("device_kernel.*")

    @property
    def host_source(self) -> str | None:
        """The source that launches it: C or C++, or Python for `nvrtc` and `cutedsl`."""
        return self._read("kernel.py" if self.backend == "nvrtc" else "host_kernel.*")

    @property
    def compile_remains(self) -> bool:
        """Whether this is a CuTeDSL kernel whose first launch still has to make its cubin."""
        return bool(self.backend == "cutedsl" and self.path and not (self.path / CUTEDSL_CUBIN).exists())

    def load(self) -> Any:
        """The JITKernel. This imports tilelang."""
        if self._load is None:
            raise JobsFailed(f"Kernel {self.name} was not built ({self.status}): {self.error}")
        return self._load()

    def _read(self, pattern: str) -> str | None:
        files = self.path.glob(pattern) if self.path else ()
        return next((file.read_text("utf-8") for file in files), None)


def _unpickle(value: Any, values: list[Any]) -> None:
    """Pickles hold fields by position, and an earlier release's lack the last ones."""
    for index, each in enumerate(fields(value)):
        object.__setattr__(value, each.name, values[index] if index < len(values) else each.default)


Artifact.__setstate__ = _unpickle  # type: ignore[attr-defined]


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    """The end of one job on one GPU type. `seconds` is its running time by phase."""

    job: Job
    gpu: str
    status: Status
    artifacts: tuple[Artifact, ...] = ()
    error: str | None = None
    log: str = field(default="", repr=False)
    node: str | None = None
    seconds: Mapping[str, float] = field(default_factory=dict)
    _spans: tuple[Span, ...] = field(default=(), repr=False, compare=False)

    @property
    def ok(self) -> bool:
        return self.status.ok

    def load(self) -> Any:
        """The job's one JITKernel. This imports tilelang."""
        if not self.ok:
            raise JobsFailed(_failure_line(self))
        if len(self.artifacts) != 1:
            raise ValueError(f"{self.job} gave {len(self.artifacts)} kernels. Load one of result.artifacts.")
        return self.artifacts[0].load()


class TrialStatus(enum.StrEnum):
    OK = "ok"
    WRONG = "wrong"
    PRUNED = "pruned"
    FAILED = "failed"
    TIMEOUT = "timeout"
    CRASHED = "crashed"


@dataclass(frozen=True, slots=True, kw_only=True)
class Trial:
    """What became of one config. The latency is its launches' median, the spread their middle half."""

    config: Mapping[str, Any]
    status: TrialStatus
    latency_ms: float | None = None
    spread_ms: float | None = None
    launches: int = 0
    error: str | None = None
    key: str | None = None
    finalist: bool = False
    resumed: bool = False  # read from an earlier sweep's saved trials


@dataclass(frozen=True, slots=True, kw_only=True)
class Tuned(Result):
    """A tuned job. Its one artifact is the winner, and its trials come best first."""

    config: Mapping[str, Any] | None = None
    latency_ms: float | None = None
    trials: tuple[Trial, ...] = field(default=(), repr=False)
    partial: bool = False  # some config was not tried or could not be measured, so a better one may exist
    untried: int = 0
    checked: bool = False  # whether outputs were compared with a reference
    card: str | None = None
    notes: tuple[str, ...] = ()
    _progress: tuple[tuple[float, float], ...] = field(
        default=(), repr=False, compare=False
    )  # seconds, best ms


Tuned.__setstate__ = _unpickle  # type: ignore[attr-defined]


def config_text(config: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in config.items()) or "the defaults"


@dataclass(frozen=True)
class Report:
    results: Sequence[Result]
    seconds: float = 0.0

    @property
    def counts(self) -> dict[str, int]:
        counts = Counter(result.status for result in self.results)
        return {status.value: counts[status] for status in Status}

    @property
    def ok(self) -> bool:
        return all(result.ok for result in self.results)

    def __str__(self) -> str:
        rest = [result for result in self.results if not (isinstance(result, Tuned) and result.ok)]
        outcome = tally({"tuned": len(self.results) - len(rest), **Report(rest).counts}) or "none started"
        return f"{counted(len(self.results), 'job')} in {self.seconds:.1f} s: {outcome}"

    def raise_for_failures(self) -> None:
        if bad := [result for result in self.results if not result.ok]:
            lines = [f"{len(bad)} of {len(self.results)} jobs were not built:", *map(_failure_line, bad[:10])]
            raise JobsFailed("\n  ".join(lines + ["..."] * (len(bad) > 10)))


def headline(error: str | None) -> str:
    """An error's first line, which states its cause."""
    return (error or "").partition("\n")[0]


def _failure_line(result: Result) -> str:
    return f"{result.job} for {result.gpu}: {result.status}: {headline(result.error)}"


class FailureRow(NamedTuple):
    """A job that was not built, or one bad config of a job that was."""

    label: str
    error: str


def failures_by_cause(results: Sequence[Result]) -> dict[str, list[FailureRow]]:
    """The commonest cause comes first."""
    groups: dict[str, list[FailureRow]] = {}
    for result in results:
        if isinstance(result, Tuned) and result.trials:
            for trial in result.trials:
                if trial.status is not TrialStatus.OK:
                    label = f"{result.job} for {result.gpu}, config {config_text(trial.config)}"
                    cause = f"{trial.status}: {headline(trial.error)}"
                    groups.setdefault(cause, []).append(FailureRow(label, trial.error or ""))
            continue
        bad: Sequence[Result | Artifact] = (
            [a for a in result.artifacts if not a.ok] if result.ok else [result]
        )
        for item in bad:
            if item.status is not Status.CANCELLED:
                config = f", config {item.config}" if isinstance(item, Artifact) else ""
                failure = FailureRow(f"{result.job} for {result.gpu}{config}", item.error or "")
                groups.setdefault(f"{item.status}: {headline(item.error)}", []).append(failure)
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))
