"""What a pool and its workers say to each other."""

import sys

import msgspec

from tlpool.core.build_context import BuildContext
from tlpool.core.gpus import Profile
from tlpool.core.request import Request, Usage
from tlpool.results import Span, Status

WARNING_MARK = "tlpool: warning: "  # starts a line of a job's log that the caller should see


def warn(warning: str) -> None:
    """In a job's process."""
    print(WARNING_MARK + warning, file=sys.stderr, flush=True)


class Message(msgspec.Struct, frozen=True, tag=True):
    pass


class Entry(msgspec.Struct, frozen=True):
    """A folder of TileLang's cache, as bytes."""

    path: str  # relative to a cache root
    files: dict[str, bytes]


class JobEnvironment(msgspec.Struct, frozen=True):
    """All that a kernel's key depends on besides the call itself."""

    profile: Profile
    env: dict[str, str]
    unset: tuple[str, ...] = ()  # variables that the caller has removed since the pool started
    cwd: str | None = None


class Origin(msgspec.Struct, frozen=True):
    """Where a job's code comes from."""

    module: str | None  # None if the kernel travels by value
    file: str | None  # set if the module was named by its file
    path: tuple[str, ...]  # the caller's own folders, to go on sys.path
    code: str | None = None  # the digest of a `Code` on a cluster, or the name of a server's client
    linked: str | None = None  # another path to the file, through a symbolic link


class Global(msgspec.Struct, frozen=True):
    """A module's global in the caller. With neither `home` nor `pickled`, a job cannot take it."""

    module: str
    name: str  # dotted for an attribute
    digest: str
    text: str
    home: str | None  # a function's own name
    pickled: bytes | None


class Call(msgspec.Struct, frozen=True):
    environment: JobEnvironment
    origin: Origin
    parts: tuple[bytes, ...]  # of the pickled job; jobs share those that are equal
    state: tuple[Global, ...] = ()
    is_logged: bool = False  # its caller has the debug log on

    @property
    def payload(self) -> bytes:
        return b"".join(self.parts)


class KernelRequest(msgspec.Struct, frozen=True):
    """A kernel that a job asked for, or with `error` one that cannot be built."""

    request: Request | None
    error: str | None = None
    tuner: int | None = None  # configs of one `@autotune` call share this
    config: str | None = None
    at_import: bool = False
    cache_dir: str | None = None  # where the job's code has moved TileLang's cache


class Upload(msgspec.Struct, frozen=True):
    """The remote that a node is to upload to."""

    url: str
    fingerprint: str  # of the caller's endpoint and key


class Outcome(msgspec.Struct, frozen=True):
    """How a task ended. BUILT stands for success of any task."""

    status: Status
    error: str | None = None
    log: str = ""
    seconds: dict[str, float] = {}
    spans: tuple[Span, ...] = ()
    rejected: bool = False  # the kernel itself does not compile, so trying again is useless


# From the pool to a worker.


class Start(Message, frozen=True):
    node: str
    batch: bool
    self_test: Call | None = None  # on a cluster: a build that tells a broken node from a broken kernel
    is_resident: bool = False  # the server's, whose kernels come one by one and minutes apart
    is_doubted: bool = False  # the self-test then runs at once, and not only after a failed build


class SetCores(Message, frozen=True):
    count: int


class Code(Message, frozen=True):
    """The caller's own files, by their names on the caller's machine."""

    digest: str
    files: dict[str, bytes]


class Elaborate(Message, frozen=True):
    id: int
    priority: int
    timeout: float
    call: Call


class Build(Message, frozen=True):
    id: int
    priority: int
    timeout: float
    call: Call  # run again only if the request was made under a callback
    request: Request  # without its TIR, if this worker made it
    parked: int | None = None  # the elaboration whose child waits to lower this request
    cache_roots: tuple[str, ...] = ()  # read for device binaries, never written
    upload: Upload | None = None


class Promote(Message, frozen=True):
    """A job with a higher priority now waits for this build."""

    id: int
    priority: int


class Cancel(Message, frozen=True):
    """Stop a task, or release its parked child."""

    id: int


class Forget(Message, frozen=True):
    """No job needs this `Code` any more."""

    digest: str


Command = Start | SetCores | Code | Forget | Elaborate | Build | Promote | Cancel

# From a worker to the pool.


class Ready(Message, frozen=True):
    unbuilt: dict[str, str] = {}  # why, for each speed-up whose library could not be made


class Passed(Message, frozen=True):
    """The first self-test succeeded."""


class Broken(Message, frozen=True):
    error: str


class Heartbeat(Message, frozen=True):
    pass


class Waiting(Message, frozen=True):
    """The task waits for a batch or a slow import, so there is room for another."""

    id: int


class Logged(Message, frozen=True):
    """A line for the debug log."""

    id: int
    text: str


class Lost(Message, frozen=True):
    """The task ended through no evident fault of its own."""

    id: int
    reason: str
    blame: bool = True  # whether it counts among the task's attempts


class Elaborated(Message, frozen=True):
    id: int
    outcome: Outcome
    asked: tuple[KernelRequest, ...] = ()


class Built(Message, frozen=True):
    id: int
    outcome: Outcome
    entries: tuple[Entry, ...] = ()
    usage: Usage = Usage()
    context: BuildContext = BuildContext()
    uploaded: Upload | None = None


Event = Ready | Passed | Broken | Heartbeat | Waiting | Logged | Lost | Elaborated | Built
