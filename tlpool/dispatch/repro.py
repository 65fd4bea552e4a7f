"""The command that repeats a failed job. The job is saved only when somebody asks for that command."""

import contextlib
import functools
import os
import shlex
import shutil
import sys
from collections.abc import Mapping

import psutil
from msgspec import structs

from tlpool.adapter import environment, toolchain
from tlpool.cache import failures
from tlpool.cache.store import Cache
from tlpool.core import credentials, user_files
from tlpool.core.messages import Call, JobEnvironment
from tlpool.core.recording import Recorded
from tlpool.errors import SetupError
from tlpool.jobs import Job
from tlpool.results import Artifact, Result, headline, set_repro
from tlpool.wording import printable

PYTHON = "{}.{}".format(*sys.version_info)


def offer(cache: Cache, started_with: Mapping[str, str], call: Call, result: Result) -> None:
    """Give the result and its artifacts their `repro_command`, if they failed.

    `started_with` is the workers' environment, which the call's variables are added to.
    """
    recorded = result.job.kernel
    if isinstance(recorded, Recorded) and recorded.kernel.request.callbacks:
        return  # without the program's callback, it is another kernel
    saver = functools.partial(functools.partial, _command, cache, started_with, call, result.job)
    bad = [each for each in result.artifacts if not each.ok]
    for each in bad:
        set_repro(each, saver(each.error, each.key, each.config))
    if not result.ok:
        cause: Artifact | None = next((each for each in bad if each.error == result.error), None)
        set_repro(result, cause.repro_command if cause else saver(result.error, None, None))


def _command(
    cache: Cache,
    started_with: Mapping[str, str],
    call: Call,
    job: Job,
    error: str | None,
    key: str | None,
    config: str | None,
) -> str | None:
    recorded = job.kernel.kernel if isinstance(job.kernel, Recorded) else None
    origin = structs.replace(call.origin, code=None)  # this machine has the files
    needed, withheld = (call.environment, ()) if recorded else _needed(call, started_with)
    failure = failures.SavedFailure(
        credentials.hidden(
            f"{job} for {call.environment.profile.name}" + f", config {config}" * bool(config)
        ),
        credentials.hidden(headline(error)),
        Call(needed, origin, call.parts, call.state),
        PYTHON,
        _tilelang(),
        recorded,
        key,
        config,
        withheld,
    )
    file = failures.save(cache, failure)
    return " ".join(map(_quoted, [*_tlpool(), "repro", str(file)])) if file else None


def _needed(call: Call, started_with: Mapping[str, str]) -> tuple[JobEnvironment, tuple[str, ...]]:
    """With the variables that another shell may lack: those that this process has set, or the job names.

    Also those of the job's that look like credentials, by name.
    """
    given, origin = psutil.Process().environ(), call.origin
    first = os.path.basename(origin.file or ""), (origin.module or "").partition(".")[0]
    named = _named_in_files(origin.path, first) | user_files.mentions(call.parts[0])
    env = {
        name: value
        for name, value in (environment.portable(started_with) | call.environment.env).items()
        if name in environment.FORWARDED or name in named or given.get(name) != value
    }
    for name in (environment.CACHE_DIR, *call.environment.unset):
        env.pop(name, None)
    kept = credentials.left_out(env)
    withheld = (env.keys() - kept.keys()) & {*named, *environment.FORWARDED}
    return structs.replace(call.environment, env=kept), tuple(sorted(withheld))


@functools.lru_cache(16)
def _named_in_files(path: tuple[str, ...], first: tuple[str, ...]) -> set[str]:
    with contextlib.suppress(SetupError):
        return user_files.snapshot(path, first).mentioned
    return set()


@functools.cache
def _tilelang() -> str | None:
    return toolchain.version_of("tilelang")


def _tlpool() -> list[str]:
    """The short name only if it leads to this environment."""
    found = shutil.which("tlpool")
    is_ours = found and os.path.dirname(found) == os.path.dirname(sys.executable)
    return ["tlpool"] if is_ours else [sys.executable, "-m", "tlpool"]


def _quoted(word: str) -> str:
    """On one line, and with nothing that a display would escape."""
    if printable(word) == word and "\n" not in word and "\t" not in word:
        return shlex.quote(word)
    return "$'{}'".format("".join(f"\\x{byte:02x}" for byte in os.fsencode(word)))
