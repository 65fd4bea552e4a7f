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
    """How a job or one of its kernels ended. Each member equals its name in lower case, as in `"built"`.

    Attributes:
        BUILT: It was compiled, and is now in the cache.
        CACHED: It was in the cache or the remote already, or another job built the same kernel.
        FAILED: The job raised an exception, or a compiler refused the kernel.
        TIMEOUT: Its deadline passed.
        CRASHED: Its process died, or it was lost each time that it ran.
        CANCELLED: It was cancelled. Only a report has this, since a future raises `CancelledError`.
    """

    BUILT = "built"
    CACHED = "cached"
    FAILED = "failed"
    TIMEOUT = "timeout"
    CRASHED = "crashed"
    CANCELLED = "cancelled"

    @property
    def ok(self) -> bool:
        """Whether this is `BUILT` or `CACHED`."""
        return self in (Status.BUILT, Status.CACHED)


class Span(NamedTuple):
    """A stretch of one core's time, by its node's clock."""

    phase: str
    node: str
    core: int
    start: float
    end: float


class Repeatable:
    """What may have failed in a build."""

    __slots__ = ("_repro",)  # no field, so it is left out of pickles and copies

    def repro_command(self) -> str | None:
        """The shell command that repeats this failure in the foreground, with stock TileLang.

        The job is saved in the pool's cache for it.

        Returns:
            The command, or `None` if no build failed, the cache cannot be written, or this object was
            copied or pickled.
        """
        save: Callable[[], str | None] | None = getattr(self, "_repro", None)
        return save() if save else None


def set_repro(failed: Repeatable, save: Callable[[], str | None]) -> None:
    object.__setattr__(failed, "_repro", save)


@dataclass(frozen=True, slots=True, kw_only=True)
class Artifact(Repeatable):
    """One kernel that a job asked for.

    The last four figures are `None` where they are not known, as for a kernel that stock TileLang built.

    Attributes:
        status: How its build ended.
        name: The name of its `PrimFunc`.
        error: Why it was not built. The first line states the cause.
        key: The hash under which TileLang looks it up.
        path: Its folder in the cache, or `None` if it was not built.
        params: Its parameters, each with a `dtype` and a `shape`. A symbolic dimension is given by its
            name, and a scalar has the shape `()`.
        arch: The architecture that it was compiled for, such as `"sm_90a"`.
        backend: TileLang's execution backend, such as `"tvm_ffi"`.
        config: Which config of an `@autotune` call it is, as text.
        registers: The registers that each thread uses.
        shared_memory: The bytes of shared memory that each block uses, static and dynamic.
        spills: The bytes that each thread spills from its registers.
        threads: The threads of each block.
    """

    status: Status
    name: str
    error: str | None = None
    key: str | None = None
    path: Path | None = None
    params: tuple[Param, ...] = ()
    arch: str | None = None
    backend: str | None = None
    config: str | None = None
    registers: int | None = None
    shared_memory: int | None = None
    spills: int | None = None
    threads: int | None = None
    _load: Callable[[], Any] | None = field(default=None, repr=False, compare=False)
    _rejected: bool = field(default=False, repr=False, compare=False)  # by a compiler

    @property
    def ok(self) -> bool:
        """Whether the kernel is in the cache."""
        return self.status.ok

    @property
    def source(self) -> str | None:
        """The generated device source, read from the cache, or `None` if the kernel is not there."""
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
        """Import TileLang, and return the kernel as its `JITKernel`. The pool may be closed by now.

        Raises:
            JobsFailed: The kernel was not built, or is no longer in the cache.
        """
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
class Result(Repeatable):
    """How one job ended on one GPU type.

    Attributes:
        job: The job.
        gpu: The name of the GPU type.
        status: That of its first kernel that was not built; otherwise `BUILT` if any was, else `CACHED`.
            An `@autotune` call succeeds if any of its configs is built.
        artifacts: The kernels that it asked for.
        error: Why it failed. The first line states the cause, and the rest says where.
        log: What the job and TileLang printed meanwhile.
        node: The machine that worked on it, or `None` if none had to.
        seconds: Its running time in each phase that it had: `import`, `elaborate`, `lower`, `headers`,
            `nvcc`, `ptxas`, `link`, and `pull` for a download from the remote.
    """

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
        """Whether the status is `BUILT` or `CACHED`."""
        return self.status.ok

    def load(self) -> Any:
        """Import TileLang, and return the job's one kernel as its `JITKernel`.

        Raises:
            JobsFailed: The kernel was not built, or is no longer in the cache.
            ValueError: The job has several kernels. Load one of its `artifacts`.
        """
        if not self.ok:
            raise JobsFailed(_failure_line(self) + _advice([self]))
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
class Trial(Repeatable):
    """What became of one config of a tuned job.

    Attributes:
        config: The keywords that were tried.
        status: `"ok"` if it ran and agreed with the reference; `"wrong"` if its output differed; `"pruned"`
            if it needs more than the GPU has; `"failed"` if it did not build or raised when launched;
            `"timeout"` if it passed a deadline; or `"crashed"` if it faulted the GPU or killed its process.
        latency_ms: The median time of its launches, in milliseconds, if its status is `"ok"`.
        spread_ms: The interquartile range of those times.
        launches: How many launches were timed.
        error: Why its status is not `"ok"`.
        key: The hash under which TileLang looks its kernel up, if it was built.
        finalist: Whether it was among the best, which are checked again and timed side by side.
        resumed: Whether it was read from the saved trials of an earlier run.
    """

    config: Mapping[str, Any]
    status: TrialStatus
    latency_ms: float | None = None
    spread_ms: float | None = None
    launches: int = 0
    error: str | None = None
    key: str | None = None
    finalist: bool = False
    resumed: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Tuned(Result):
    """The result of `Pool.tune`. It is a `Result` whose one artifact is the winner, so `load()` gives that.

    Attributes:
        config: The winning config, or `None` if no config passed.
        latency_ms: The winner's median time, in milliseconds.
        trials: What became of each config, best first.
        partial: Whether a better config may exist, since some were not tried or could not be measured.
        untried: How many configs have no trial.
        checked: Whether outputs were compared with a reference.
        card: The full name of the GPU that measured.
        notes: Sentences on anything that you should know before you rely on the winner.
    """

    config: Mapping[str, Any] | None = None
    latency_ms: float | None = None
    trials: tuple[Trial, ...] = field(default=(), repr=False)
    partial: bool = False
    untried: int = 0
    checked: bool = False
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
    """The results of `Pool.warm`. Printing it gives a summary of one line.

    Attributes:
        results: One result for each job and GPU type.
        seconds: How long the whole call took.
    """

    results: Sequence[Result]
    seconds: float = 0.0

    @property
    def counts(self) -> dict[str, int]:
        """How many results have each status, as in `{"built": 3, "cached": 1, "failed": 0, ...}`."""
        counts = Counter(result.status for result in self.results)
        return {status.value: counts[status] for status in Status}

    @property
    def ok(self) -> bool:
        """Whether every job is built or cached."""
        return all(result.ok for result in self.results)

    def __str__(self) -> str:
        rest = [result for result in self.results if not (isinstance(result, Tuned) and result.ok)]
        outcome = tally({"tuned": len(self.results) - len(rest), **Report(rest).counts}) or "none started"
        return f"{counted(len(self.results), 'job')} in {self.seconds:.1f} s: {outcome}"

    def raise_for_failures(self) -> None:
        """Do nothing if every job is built or cached.

        Raises:
            JobsFailed: Some are not. Its message names the first ten, with their causes, and gives the
                command that repeats the first.
        """
        if bad := [result for result in self.results if not result.ok]:
            lines = [f"{len(bad)} of {len(self.results)} jobs were not built:", *map(_failure_line, bad[:10])]
            raise JobsFailed("\n  ".join(lines + ["..."] * (len(bad) > 10)) + _advice(bad))


def headline(error: str | None) -> str:
    """An error's first line, which states its cause."""
    return (error or "").partition("\n")[0]


def _failure_line(result: Result) -> str:
    return f"{result.job} for {result.gpu}: {result.status}: {headline(result.error)}"


def _advice(bad: Sequence[Result]) -> str:
    first = next((result for result in bad if result.status is not Status.CANCELLED), None)
    command = first and first.repro_command()
    return f"\nTo repeat {first.job} in the foreground:\n  {command}" if first and command else ""


class FailureRow(NamedTuple):
    """A job that was not built, or one bad config of a job that was."""

    label: str
    error: str
    failed: Repeatable


def failures_by_cause(results: Sequence[Result]) -> dict[str, list[FailureRow]]:
    """The commonest cause comes first."""
    groups: dict[str, list[FailureRow]] = {}
    for result in results:
        if isinstance(result, Tuned) and result.trials:
            for trial in result.trials:
                if trial.status is not TrialStatus.OK:
                    label = f"{result.job} for {result.gpu}, config {config_text(trial.config)}"
                    cause = f"{trial.status}: {headline(trial.error)}"
                    groups.setdefault(cause, []).append(FailureRow(label, trial.error or "", trial))
            continue
        bad: Sequence[Result | Artifact] = (
            [a for a in result.artifacts if not a.ok] if result.ok else [result]
        )
        for item in bad:
            if item.status is not Status.CANCELLED:
                config = f", config {item.config}" if isinstance(item, Artifact) else ""
                failure = FailureRow(f"{result.job} for {result.gpu}{config}", item.error or "", item)
                groups.setdefault(f"{item.status}: {headline(item.error)}", []).append(failure)
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))
