"""`tlpool run`."""

import contextlib
import enum
from pathlib import Path
from typing import Annotated

import typer

from tlpool.cli import options
from tlpool.cli.record import say


class OnMiss(enum.StrEnum):
    BUILD = "build"
    WARN = "warn"
    FAIL = "fail"


def run(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="The program to run.", show_default=False)
    ],
    gpu: Annotated[
        str | None,
        typer.Option(
            "--gpu",
            "-g",
            metavar="GPU",
            help="Compile for this GPU type, on a machine that has none. No kernel can be launched.",
            autocompletion=options.gpu_names,
        ),
    ] = None,
    address: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="A Ray cluster to build on, or 'auto'. Default: `address` in pyproject.toml.",
        ),
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS", help="Each kernel's deadline. Default: `timeout` in pyproject.toml, else none."
        ),
    ] = None,
    ahead: Annotated[
        list[Path] | None,
        typer.Option(metavar="SOURCE", help="A recording or sweep to build meanwhile. May be repeated."),
    ] = None,
    record: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Add the kernels that are asked for to a recording.")
    ] = None,
    on_miss: Annotated[
        OnMiss,
        typer.Option(
            case_sensitive=False,
            help="What to do on a miss: build the kernel, warn and build it, or stop the program.",
        ),
    ] = OnMiss.BUILD,
    trials: Annotated[
        int | None,
        typer.Option(metavar="N", help="Have each @autotune call try so many configs, chosen by a model."),
    ] = None,
    remote: options.RemoteUrl = None,
    remote_read_only: options.RemoteReadOnly = False,
    _verbose: options.Verbose = False,
) -> None:
    """Run a program, and have the server build each kernel that it misses.

    A miss is a kernel that TileLang's cache lacks. The server starts by itself, and builds on all cores.
    If it cannot build a kernel, the program compiles it as usual. Exits as the program does.
    """
    from tlpool.intercept import enabling

    live = enabling.checked(gpu, address, timeout, on_miss.value, trials, remote, remote_read_only)
    building = enabling.start(live, ahead or (), gpu, timeout)

    from tlpool.intercept import launch, recorder
    from tlpool.process.session import Notice

    with (
        recorder.appending(record) if record else contextlib.nullcontext() as file,
        recorder.new_session(file, None, live=live) as journal,
    ):
        status = launch.run(command, {}, journal, lambda text: say(f"warning: {text}"))
    if building:
        building.cancel()
    for text in journal.heard[Notice.ERROR] if record else ():
        say(f"warning: {record} is not complete. {text}")
    for text in (*journal.heard[Notice.MISS], *journal.heard[Notice.FATAL]):
        say(f"stopped the program: {text}")
        launch.exit_as(1 if journal.heard[Notice.MISS] else 2)
    say(str(enabling.total(journal, building)))
    launch.exit_as(status)
