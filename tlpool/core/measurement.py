"""What a sweep and a GPU process say to each other, and the job that builds one config."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import msgspec

from tlpool.core.messages import Call, Code, Entry, Heartbeat, JobEnvironment, Message
from tlpool.core.request import Request
from tlpool.jobs import Job
from tlpool.results import TrialStatus

PASS_CONFIGS = "pass_configs"  # as in TileLang, this key of a config is not an argument
MAX_TENSOR_BYTES = 512 << 20  # of the tensors that one case's functions hold
MAX_HINTS = 32

# By text, since that is all that a saved trial or a compiler gives.
_TRANSIENT = re.compile(
    r"out[ _]of[ _]memory|MemoryError|MemoryAllocation|ALLOC(ATION)?_FAILED|bad_alloc|allocate memory"
    r"|No space left|quota exceeded|Too many open files|temporarily unavailable|start new thread"
    r"|Stale file handle|Input/output error|busy or unavailable|uncorrectable (ECC|NVLink)|ECC_?UNCORRECTABLE"
    r"|(was killed:|died of) (Killed|Terminated|Hangup|Interrupt)|lost each time"
    r"|perhaps for lack of memory|parent process died",
    re.IGNORECASE,
)


def is_transient(error: str | None) -> bool:
    """Whether a failure may come from the machine's state, and so says nothing about a config."""
    return bool(_TRANSIENT.search(error or ""))


@dataclass(frozen=True, eq=False, repr=False)
class Candidate(Job):
    """A job under one config."""

    passes: Mapping[str, Any] | None = field(default=None, kw_only=True)  # on top of the kernel's own
    own: bytes | None = field(default=None, kw_only=True, repr=False)  # a config of its `@autotune`, pickled

    @classmethod
    def of(cls, job: Job, config: Mapping[str, Any], own: bytes | None = None) -> "Candidate":
        same = _fields_of(job)
        same["kwargs"] = {**job.kwargs, **{name: config[name] for name in config if name != PASS_CONFIGS}}
        return cls(**same, passes=config.get(PASS_CONFIGS), own=own)


@dataclass(frozen=True, eq=False, repr=False)
class JobWithTensors(Job):
    """A job whose function may need the data of its tensors. Pickling adds them to `tensors`."""

    tensors: list[Any] = field(default_factory=list, kw_only=True, repr=False)

    @classmethod
    def of(cls, job: Job, tensors: list[Any]) -> "JobWithTensors":
        return cls(**_fields_of(job), tensors=tensors)


def _fields_of(job: Job) -> dict[str, Any]:
    return {each.name: getattr(job, each.name) for each in fields(Job)}


# To the GPU process.


class TensorData(msgspec.Struct, frozen=True):
    data: bytes  # from the first element to the last, gaps included
    on_cpu: bool


class Begin(Message, frozen=True):
    """The first step of each process. Answered by a `Card`."""

    context: JobEnvironment


class OpenCase(Message, frozen=True):
    """Take up a case. Answered by `CaseOpened`."""

    job: Call
    reference: Call | None
    inputs: Call | None
    code: tuple[Code, ...]
    rtol: float | None
    atol: float | None
    tensors: tuple[TensorData | None, ...] = ()  # those of the three `JobWithTensors`s; None stays described
    hints: Call | None = None


class Load(Message, frozen=True):
    """Load a kernel, make its inputs and run the reference: all that the config is not to blame for."""

    request: Request
    entry: Entry


class Launch(Message, frozen=True):
    """Launch a loaded kernel. Answered by `Measurement`."""

    key: str
    check: bool
    launches: int
    give_up_above: float | None = None  # milliseconds


class Export(Message, frozen=True):
    """Make TileLang's tuning result for a loaded kernel. Answered by `Exported`."""

    key: str
    config: dict[str, Any]
    latency_ms: float


GpuStep = Begin | OpenCase | Load | Launch | Export


class GpuCommand(msgspec.Struct, frozen=True):
    """For the supervisor of the GPU process. A `Begin` replaces that process."""

    step: GpuStep
    timeout: float


# From the GPU process.


class Card(Message, frozen=True):
    model: str
    arch: str
    driver: str
    node: str
    limits: dict[str, int] = msgspec.field(default_factory=dict)  # by the names of a profile


class OwnConfig(msgspec.Struct, frozen=True):
    plain: dict[str, Any]
    pickled: bytes  # the caller could not load it without importing TileLang


class CaseOpened(Message, frozen=True):
    fingerprint: str  # of the inputs, the reference and the tolerances
    checked: bool
    configs: tuple[OwnConfig, ...] | None  # None unless the job makes an `@autotune` call
    identity: str = ""  # of that job's name and arguments, of which the tuner's key may leave some out
    hints: tuple[dict[str, Any], ...] = ()


class Loaded(Message, frozen=True):
    pass


class Measurement(Message, frozen=True, tag="Ran"):  # the tag is in saved trials
    status: TrialStatus
    error: str | None = None
    samples: tuple[float, ...] = ()  # milliseconds
    gpu: int = 0  # which of its sweep's GPUs

    @property
    def is_transient(self) -> bool:
        return self.status is not TrialStatus.WRONG and is_transient(self.error)


class Exported(Message, frozen=True):
    entry: Entry | None
    obstacle: str | None = None
    aliases: tuple[str, ...] = ()  # other paths that the same call can look in, which get a copy


class Fault(Message, frozen=True):
    """The step failed, and its process is gone."""

    status: TrialStatus
    error: str


GpuReply = Card | CaseOpened | Loaded | Measurement | Exported | Fault | Heartbeat
