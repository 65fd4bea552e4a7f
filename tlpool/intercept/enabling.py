"""`tlpool.enable()`, and what it shares with `tlpool run`."""

import atexit
import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import msgspec

from tlpool.errors import SetupError
from tlpool.process import limits
from tlpool.process.session import Journal, Live, Notice, Session
from tlpool.server import connection, running
from tlpool.server.counts import Counts

if TYPE_CHECKING:
    from tlpool.server.ahead import Ahead

_enabled = contextlib.ExitStack()
atexit.register(_enabled.close)  # while the modules that it needs are still there


def enable(
    *,
    gpu: str | os.PathLike[str] | None = None,
    address: str | None = None,
    timeout: float | None = None,
    ahead: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] = (),
    record: str | os.PathLike[str] | None = None,
    on_miss: Literal["build", "warn", "fail"] = "build",
    trials: int | None = None,
) -> None:
    """Do for this process what `tlpool run` does for a program.

    From now on, each kernel that the cache lacks is built by tlpool's server, which is started if need be.
    That also holds for the Python processes that this one starts. If the server cannot build a kernel,
    TileLang compiles it as usual. Call this before `import tilelang` if you can, so that the server starts
    meanwhile. A later call replaces the options.

    The cache, the remote, `address` and `timeout` may come from `[tool.tlpool]` in your `pyproject.toml`.
    Its cache and remote are put into `os.environ`, where TileLang and child processes look for them.

    Args:
        gpu: Compile for this GPU type, on a machine that has none. No kernel can then be launched.
        address: A Ray cluster to build on: its head's `"HOST:PORT"`, or `"auto"`.
        timeout: The seconds that each kernel may take to compile, after which the call that asked for it
            raises `TimeoutError`. By default there is no limit.
        ahead: Recordings or sweep files whose kernels are built meanwhile, before they are asked for.
        record: A recording to which each kernel that is asked for is added.
        on_miss: What to do when the cache lacks a kernel: `"build"` it, `"warn"` and build it, or `"fail"`,
            which ends the process.
        trials: Have each `@tilelang.autotune` call try only so many configs, chosen by a model.

    Raises:
        SetupError: An argument, a setting or one of the files is bad.
    """
    from tlpool.core import recording
    from tlpool.intercept import recorder

    live = checked(gpu, address, timeout, on_miss, trials)
    output = Path(record).absolute() if record else None
    if output:
        recording.RecordingWriter(output).prepare()
    sources = [Path(ahead)] if isinstance(ahead, str | os.PathLike) else [*map(Path, ahead)]
    building = start(live, sources, gpu, timeout)
    _enabled.close()
    if building:
        _enabled.callback(building.cancel)
    session = Session("", str(output) if output else None, None, recorder.given_settings(), live=live)
    _enabled.enter_context(served(session))


@contextlib.contextmanager
def served(session: Session) -> Iterator[None]:
    """This process is in the session, and so are those that it starts."""
    from tlpool.intercept import attach
    from tlpool.process.import_hook import Finder

    has_profile = session.live and session.live.gpu
    finder = Finder(("tilelang", "torch", "tvm_ffi") if has_profile else ("tilelang",), attach.importing)
    with session.entered(), attach.joined(session, finder):
        yield


def checked(
    gpu: str | os.PathLike[str] | None,
    address: str | None,
    timeout: float | None,
    on_miss: str,
    trials: int | None = None,
    remote: str | None = None,
    remote_read_only: bool = False,
) -> Live:
    """Also sets the variables that the program needs. The project's `gpus` never replaces its real GPU."""
    from tlpool.adapter import toolchain
    from tlpool.core import debug_log, gpus
    from tlpool.sources import project, quantities

    debug_log.start()
    if on_miss not in ("build", "warn", "fail"):
        raise SetupError(f"on_miss must be 'build', 'warn' or 'fail', not {on_miss!r}.")
    quantities.check_trials(trials)
    limits.settings()  # these refuse a bad variable here, and not in the server
    limits.idle_seconds()
    if profile := gpus.resolve(gpu) if gpu else None:
        toolchain.require_nvcc(profile)
    timeout = project.timeout(timeout).value
    deadline = None if timeout is None else min(limits.checked_timeout(timeout), 1e6)
    project.hand_over_remote(remote, remote_read_only)
    project.hand_over_cache()
    toolchain.log()
    return Live(profile, project.address_for_programs(address), deadline, on_miss, trials)


def start(
    live: Live, ahead: Sequence[Path], gpu: str | os.PathLike[str] | None, timeout: float | None = None
) -> "Ahead | None":
    """Start the server, and give it the sources. Raises SetupError for a bad one.

    `timeout` is the flag's, which unlike the project's beats a sweep's own.
    """
    if not ahead:
        if live.on_miss != "fail":
            running.log_state(live.address)
            connection.start_early(live.address)
        return None
    from tlpool.server.ahead import Ahead
    from tlpool.sources import job_groups

    groups = job_groups.read(ahead, [os.fspath(gpu)] if gpu else [], for_this_machine=True)
    building = Ahead(live.address, live.timeout)
    building.add(groups, timeout and live.timeout)
    building.finish()
    return building


def total(journal: Journal, building: "Ahead | None") -> Counts:
    """Of all the session's processes, as far as the journal has been read."""
    heard = (msgspec.json.decode(text.partition(" ")[2], type=Counts) for text in journal.heard[Notice.COUNT])
    return sum(heard, Counts(built_ahead=building.built if building else 0))
