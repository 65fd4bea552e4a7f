"""What a worker tells its forked processes to do, and what they answer."""

from tlpool.core.messages import Call, Code, JobEnvironment, KernelRequest, Message, Origin
from tlpool.core.request import Request
from tlpool.nvcc.host import HostBuild
from tlpool.nvcc.plan import Plan


class Import(Message, frozen=True):
    """Import a module, then serve as a parent. `context` is set for the first import of a chain."""

    module: str | None
    origin: Origin
    context: JobEnvironment | None
    code: Code | None
    for_each_job: bool = False  # leave the import to the jobs


class RunJob(Message, frozen=True):
    call: Call
    lower: str | None = None  # lower this key at the moment that the job asks for it


class Lower(Message, frozen=True):
    """`context` is set unless this process made the request itself."""

    request: Request
    context: JobEnvironment | None


Step = Import | RunJob | Lower


class Started(Message, frozen=True):
    stub: HostBuild | None
    unbuilt: dict[str, str]  # as in `Ready`


class Imported(Message, frozen=True):
    asked: tuple[KernelRequest, ...]
    files: dict[str, tuple[int, int]]  # the user's own, with their sizes and times
    can_fork: bool  # false if the import has left threads or processes at work


class JobEnded(Message, frozen=True):
    asked: tuple[KernelRequest, ...]
    error: str | None
    parked: bool  # the process waits, and can lower what it asked for


class Lowered(Message, frozen=True):
    plan: Plan


Reply = Started | Imported | JobEnded | Lowered
