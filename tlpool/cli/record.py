"""`tlpool record`."""

import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tlpool.cli import coverage, display, options
from tlpool.wording import counted

if TYPE_CHECKING:
    from tlpool.core.gpus import Profile
    from tlpool.process.session import Journal


@dataclass(frozen=True)
class CommandRun:
    status: int
    journal: "Journal"
    label: str  # names the GPU type, if there are several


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
            help="Use this GPU profile and no GPU, and compile nothing. If repeated, run once for each.",
            autocompletion=options.gpu_names,
        ),
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Start the recording afresh, if the command succeeds.")
    ] = False,
    _verbose: options.Verbose = False,
) -> None:
    """Run a program, and note every kernel that it asks TileLang for.

    `tlpool warm` builds such a recording on any machine, and `tlpool check` compares it with a cache.
    """
    from tlpool.intercept import launch, recorder
    from tlpool.process.session import Notice
    from tlpool.sources import project

    profiles = resolved(gpu or ())
    project.hand_over_cache()
    runs: list[CommandRun] = []
    is_replacing = replace and output.exists()
    opened = (
        recorder.replacing(output, lambda: not status_of(runs)) if replace else recorder.appending(output)
    )
    with opened as file:
        runs += watch_each(command, file, profiles, {})
    if not (is_replacing and status_of(runs)):
        for run in runs:
            if count := len(run.journal.heard[Notice.ASKED]):
                say(f"recorded {counted(count, 'kernel')}{run.label} in {output}")
    launch.exit_as(status_of(runs))


def status_of(runs: Sequence[CommandRun]) -> int:
    """That of the last run that failed."""
    return next((run.status for run in reversed(runs) if run.status), 0)


def resolved(gpu: Sequence[str]) -> list["Profile"]:
    """Refuses any type that cannot be simulated here, before the command runs for the first."""
    from tlpool.adapter import toolchain
    from tlpool.core import gpus

    profiles = gpus.distinct([gpus.resolve(name) for name in gpu])
    for profile in profiles:
        toolchain.require_nvcc(profile)  # its version is part of the key
    return profiles


def watch_each(
    command: Sequence[str], output: Path | None, profiles: Sequence["Profile"], env: Mapping[str, str]
) -> list[CommandRun]:
    """Run the command for each GPU type in turn, or once on the real GPU."""
    runs: list[CommandRun] = []
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    turns: list[Profile | None] = [*profiles] or [None]
    for profile in turns:
        # A miss and a failed test give 1. A program that catches Ctrl-C gives another, as pytest does.
        if runs and runs[-1].status not in (0, 1):
            left = ", ".join(each.name for each in profiles[len(runs) :])
            say(f"the command failed{runs[-1].label}, so it was not run for {left}")
            break
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)  # a run leaves signals blocked
        label = f" for {profile.name}" if profile and len(profiles) > 1 else ""
        runs.append(CommandRun(*_watch(command, output, profile, env), label))
    return runs


def _watch(
    command: Sequence[str], output: Path | None, profile: "Profile | None", env: Mapping[str, str]
) -> tuple[int, "Journal"]:
    """Run the command, and say what went wrong. Its own failure comes before the session's."""
    from tlpool.core import gpus
    from tlpool.intercept import launch, recorder
    from tlpool.process.coverage import Coverage
    from tlpool.process.session import Notice

    with recorder.new_session(output, profile) as journal:
        status = launch.run(command, env, journal, lambda text: say(f"warning: {text}"))
    for miss in journal.heard[Notice.MISS]:
        say(f"stopped the program: {miss}")
        return 1, journal
    if profile and journal.heard[Notice.COVERAGE] and not journal.heard[Notice.FATAL]:
        for line in coverage.lines(Coverage.of(journal.heard[Notice.COVERAGE], status), profile.name):
            say(line)
    if fault := journal.fault():
        if status and not any(journal.heard[kind] for kind in (Notice.ERROR, Notice.FATAL)):
            done = "recorded" if output else "checked"
            fault = f"Nothing was {done}: the program failed before it asked TileLang for a kernel."
            if not profile and not gpus.local_card():
                fault += " If it lacks a GPU, name a type, as in `-g H100`."
        say(f"error: {fault}")
        return status if status and not journal.heard[Notice.FATAL] else 2, journal
    return status, journal


def say(text: str) -> None:
    """Standard output is the program's."""
    display.complain(f"tlpool: {text}")
