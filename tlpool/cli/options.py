"""The flags that commands share."""

import enum
import os
import shlex
import shutil
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option
from typer.core import TyperCommand

from tlpool.errors import SetupError


class PlacementChoice(enum.StrEnum):
    DEFAULT = "default"
    PINNED = "pinned"
    ANY = "any"


def gpu_names(incomplete: str) -> list[str]:
    """For the shell's completion, which falls back on file names."""
    from tlpool.core.gpus import shipped

    names = [profile.name for profile in shipped()]
    return [name for name in names if name.startswith(incomplete)] or [
        name.lower() for name in names if name.lower().startswith(incomplete)
    ]


def _turn_on_log(is_asked: bool) -> None:
    if is_asked:
        from tlpool.core import debug_log

        os.environ[debug_log.VARIABLE] = "debug"  # so a program that is launched has it too
        debug_log.start()


Verbose = Annotated[
    bool,
    Option(
        "--verbose",
        "-v",
        callback=_turn_on_log,
        help="Write a debug log to standard error, as TLPOOL_LOG=debug does.",
    ),
]
Gpus = Annotated[
    list[str] | None,
    Option(
        "--gpu",
        "-g",
        metavar="GPU",
        help="A GPU type: a name such as H100, an architecture such as sm_90a, or a profile file. "
        "May be repeated. Default: the source's own, else `gpus` in pyproject.toml, else this machine's.",
        autocompletion=gpu_names,
    ),
]
CacheDir = Annotated[
    str | None,
    Option(
        metavar="DIR",
        help="TileLang's cache. Default: TILELANG_CACHE_DIR, else `cache_dir` in pyproject.toml, "
        "else ~/.tilelang/cache.",
    ),
]
RemoteUrl = Annotated[
    str | None,
    Option(
        metavar="URL",
        help="Share kernels through s3://, gs://, https:// or a folder. "
        "Default: TLPOOL_REMOTE, else `remote` in pyproject.toml. '' means none.",
    ),
]
RemoteReadOnly = Annotated[
    bool,
    Option(
        "--remote-read-only",
        help="Upload nothing to the remote. "
        "Default: TLPOOL_REMOTE_READ_ONLY, else `remote_read_only` in pyproject.toml.",
    ),
]
Address = Annotated[
    str | None,
    Option(
        metavar="HOST:PORT",
        help="A Ray cluster to build on: its head, ray://HOST:PORT or 'auto'. "
        "Default: RAY_ADDRESS, else `address` in pyproject.toml, else this machine.",
    ),
]
Workers = Annotated[
    int | None,
    Option("--workers", "-j", min=1, metavar="N", help="Compiles at once. Default: the cores at hand."),
]
Timeout = Annotated[
    float | None,
    Option(
        metavar="SECONDS",
        help="Each job's deadline. Default: the sweep's, else `timeout` in pyproject.toml, else 300.",
    ),
]
ReportFile = Annotated[
    list[Path] | None,
    Option(
        "--report",
        metavar="FILE",
        help="Write a report: .json, .csv, .html, or .xml for JUnit. May be repeated.",
    ),
]
Batch = Annotated[
    bool,
    Option(
        "--batch/--no-batch",
        help="Let kernels share an nvcc run, which is faster and gives the same machine code.",
    ),
]
Placement = Annotated[
    PlacementChoice,
    Option(
        case_sensitive=False,
        help="Which Ray nodes may build: those with the GPU type or with no GPU (default), "
        "only those with the type (pinned), or all (any).",
    ),
]
Wait = Annotated[
    float, Option(min=0, metavar="SECONDS", help="If no Ray node fits, wait this long for an autoscaler.")
]
Replicate = Annotated[
    bool,
    Option(
        "--replicate", help="Also put each kernel into the cache of every Ray node that has its GPU type."
    ),
]


def of_a_group(_verbose: Verbose = False) -> None:
    pass


class SourcesOrCommand(TyperCommand):
    """Keeps what follows `--` apart from the sources."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--" in args:
            at = args.index("--")
            args, ctx.meta["command"] = args[:at], args[at + 1 :]
        return super().parse_args(ctx, args)


def command_or_sources(context: Context, sources: list[Path] | None) -> list[str]:
    """The command, or nothing if there are sources."""
    command: list[str] = context.meta.get("command", [])
    if bool(sources) == bool(command):
        raise SetupError("Give either sweep files and recordings, or `--` and a command.")
    if sources and shutil.which(sources[0]) and not sources[0].exists():
        words = shlex.join(map(str, sources))
        raise SetupError(f"{sources[0]} is a command. Put `--` before it, after any flags: -- {words}")
    return command
