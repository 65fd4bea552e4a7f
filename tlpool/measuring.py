"""What a sweep and a GPU process say to each other, and the job that builds one config."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import msgspec

from tlpool.jobs import Job
from tlpool.messages import Call, Code, Context, Entry, Heartbeat, Message
from tlpool.request import Request
from tlpool.results import TrialStatus

PASS_CONFIGS = "pass_configs"  # as in TileLang, this key of a config is not an argument


@dataclass(frozen=True, eq=False, repr=False)
class Candidate(Job):
    """A job under one config."""

    passes: Mapping[str, Any] | None = field(default=None, kw_only=True)  # on top of the kernel's own
    own: bytes | None = field(default=None, kw_only=True, repr=False)  # a config of its `@autotune`, pickled

    @classmethod
    def of(cls, job: Job, config: Mapping[str, Any], own: bytes | None = None) -> "Candidate":
        same = {each.name: getattr(job, each.name) for each in fields(Job)}
        same["kwargs"] = {**job.kwargs, **{name: config[name] for name in config if name != PASS_CONFIGS}}
        return cls(**same, passes=config.get(PASS_CONFIGS), own=own)


# To the GPU process.


class Begin(Message, frozen=True):
    """The first step of each process. Answered by a `Card`."""

    context: Context


class Open(Message, frozen=True):
    """Take up a case. Answered by `Opened`."""

    job: Call
    reference: Call | None
    inputs: Call | None
    code: tuple[Code, ...]
    rtol: float | None
    atol: float | None


class Load(Message, frozen=True):
    """Load a kernel, make its inputs and run the reference: all that the config is not to blame for."""

    request: Request
    entry: Entry


class Run(Message, frozen=True):
    """Launch a loaded kernel. Answered by `Ran`."""

    key: str
    check: bool
    launches: int
    give_up_above: float | None = None  # milliseconds


class Export(Message, frozen=True):
    """Make TileLang's tuning result for a loaded kernel. Answered by `Exported`."""

    key: str
    config: dict[str, Any]
    latency_ms: float


Step = Begin | Open | Load | Run | Export


class Order(msgspec.Struct, frozen=True):
    """For the keeper of the GPU process. A `Begin` replaces that process."""

    step: Step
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


class Opened(Message, frozen=True):
    fingerprint: str  # of the inputs, the reference and the tolerances
    checked: bool
    configs: tuple[OwnConfig, ...] | None  # None unless the job makes an `@autotune` call


class Loaded(Message, frozen=True):
    pass


class Ran(Message, frozen=True):
    status: TrialStatus
    error: str | None = None
    samples: tuple[float, ...] = ()  # milliseconds


class Exported(Message, frozen=True):
    entry: Entry | None
    obstacle: str | None = None


class Fault(Message, frozen=True):
    """The step failed, and its process is gone."""

    status: TrialStatus
    error: str


Answer = Card | Opened | Loaded | Ran | Exported | Fault | Heartbeat
