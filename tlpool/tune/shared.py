"""What the cases of a sweep have in common."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from tlpool.cache.inspection import WinnerMark
from tlpool.cache.store import Cache
from tlpool.core.gpus import Profile
from tlpool.jobs import Job
from tlpool.results import Artifact, Result, Trial
from tlpool.tune.gpu_pool import GpuPool
from tlpool.tune.guide import Guides
from tlpool.tune.spec import Limits


@dataclass(frozen=True)
class Shared:
    cache: Cache
    profile: Profile
    gpu_pool: GpuPool
    limits: Limits
    deadline: float
    build: Callable[[Iterable[tuple[int, Job]], Callable[[int, Result], None]], None]
    artifacts: dict[str, Artifact]
    on_trial: Callable[[Job, Trial], None]
    guides: Guides
    began: float
    winners: dict[str, WinnerMark] = field(default_factory=dict)
