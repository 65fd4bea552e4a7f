"""`tlpool repro`."""

from pathlib import Path
from typing import Annotated

import typer

from tlpool.cli import display, options
from tlpool.cli.record import say
from tlpool.wording import counted

_SAME_JOB = (
    "If you have changed nothing since, the fault was tlpool's, or a passing one such as a deadline or a "
    "lack of memory."
)
_ANOTHER_KERNEL = (
    "The job no longer asks for the kernel that failed, so its code, a variable that it reads or the "
    "toolchain has changed."
)


def repro(
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE", help="A saved failure, as `warm` or `tune` names it.", show_default=False
        ),
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="DIR",
            help="Where to keep the sources. Default: a new temporary folder.",
        ),
    ] = None,
    debug: Annotated[bool, typer.Option("--pdb", help="Start Python's debugger where it fails.")] = False,
    _verbose: options.Verbose = False,
) -> None:
    """Repeat a failed build in the foreground with stock TileLang, and keep its sources.

    It needs no GPU, and leaves the cache alone. A kernel that was named is imported from today's files.
    Exits with 0 if it builds and with 1 if not. A crash or Ctrl-C prints the Python stack.
    """
    import traceback

    from tlpool.cache import failures
    from tlpool.commands import repro

    failure = failures.read(file)
    repro.require_repeatable(failure)
    say(f"repeating {failure.label}, which ended with: {failure.error}")
    kept = repro.folder_for_sources(output)
    try:
        built = repro.repeat(failure, kept, say)
    except (Exception, SystemExit) as error:
        display.complain("".join(traceback.format_exception(error)).rstrip())
        if any(kept.glob("*/tir.txt")):
            say(f"it fails with stock TileLang too. Its sources are in {kept}.")
        else:  # the error may be the job's own, or the simulated GPU's
            say("it fails again. It made no source.")
        if debug:
            import pdb

            pdb.post_mortem(error.__traceback__)
        raise typer.Exit(1) from None
    is_same = failure.recorded or failure.key in (None, *built)
    verdict = _SAME_JOB if is_same else _ANOTHER_KERNEL
    say(f"stock TileLang built {counted(len(built), 'kernel')}, whose sources are in {kept}. {verdict}")
