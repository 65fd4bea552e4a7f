"""`tlpool record`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tlpool.cli import display, options
from tlpool.errors import SetupError
from tlpool.wording import counted

if TYPE_CHECKING:
    from tlpool.process.session import Journal


def record(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="The program to run.", show_default=False)
    ],
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="FILE", help="The recording. An existing one is added to."),
    ],
    gpu: Annotated[
        list[str] | None,
        typer.Option(
            "--gpu",
            "-g",
            metavar="GPU",
            help="Use this GPU profile and no GPU, and compile nothing.",
            autocompletion=options.gpu_names,
        ),
    ] = None,
) -> None:
    """Run a program, and note every kernel that it asks TileLang for."""
    from tlpool.intercept import launch, recorder
    from tlpool.process.session import Notice

    with recorder.appending(output):
        status, journal = watch(command, output, gpu or (), {})
    if count := len(journal.heard[Notice.ASKED]):
        say(f"recorded {counted(count, 'kernel')} in {output}")
    launch.exit_as(status)


def watch(
    command: Sequence[str], output: Path | None, gpu: Sequence[str], env: Mapping[str, str]
) -> tuple[int, "Journal"]:
    """Run the command, and say what went wrong. Its own failure comes before the session's."""
    from tlpool.adapter import toolchain
    from tlpool.core import gpus
    from tlpool.intercept import launch, recorder
    from tlpool.process.session import Notice

    profiles = gpus.distinct([gpus.resolve(name) for name in gpu])
    if len(profiles) > 1:
        raise SetupError("A program runs for one GPU type at a time. Run it once for each.")
    for profile in profiles:
        toolchain.require_nvcc(profile)  # its version is part of the key
    with recorder.new_session(output, profiles[0] if profiles else None) as journal:
        status = launch.run(command, env, journal, lambda text: say(f"warning: {text}"))
    for miss in journal.heard[Notice.MISS]:
        say(f"stopped the program: {miss}")
        return 1, journal
    if fault := journal.fault():
        if status and not any(journal.heard[kind] for kind in (Notice.ERROR, Notice.FATAL)):
            done = "recorded" if output else "checked"
            fault = f"Nothing was {done}: the program failed before it asked TileLang for a kernel."
            if not profiles and not gpus.local_card():
                fault += " If it lacks a GPU, name a type, as in `-g H100`, and pass meta tensors."
        say(f"error: {fault}")
        return status if status and not journal.heard[Notice.FATAL] else 2, journal
    return status, journal


def say(text: str) -> None:
    """Standard output is the program's."""
    display.complain(f"tlpool: {text}")
