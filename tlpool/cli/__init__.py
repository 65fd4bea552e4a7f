"""The command line. Commands import what they need when they run, so that `--help` is quick."""

import logging
import os
import signal
import sys
from typing import Annotated, Any, NoReturn

import typer

import tlpool
from tlpool.cli import (
    cache,
    check,
    display,
    doctor,
    gpus,
    options,
    record,
    repro,
    run,
    server,
    streams,
    tune,
    warm,
)
from tlpool.errors import SetupError, log

_HELP = ["-h", "--help"]

app = typer.Typer(
    help="Compile TileLang kernels ahead of time, for any GPU type, into TileLang's own cache.",
    epilog="Example: tlpool warm sweep.toml -g H100",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": _HELP},
)
app.command(epilog="Example: tlpool warm -g H100 -- pytest tests/", cls=options.SourcesOrCommand)(warm.warm)
app.command(
    epilog="Example: tlpool run -- python tune_my_kernel.py",
    context_settings={"allow_interspersed_args": False},
)(run.run)
app.command(epilog="Example: tlpool tune sweep.toml --budget 600 --report tuning.html")(tune.tune)
app.command(
    epilog="Example: tlpool record -o app.tlrec -- python serve.py",
    context_settings={"allow_interspersed_args": False},
)(record.record)
app.command(epilog="Example: tlpool check app.tlrec", cls=options.SourcesOrCommand)(check.check)
app.command(epilog="Example: tlpool repro 3f9a61c07b2e.tlfail -o sources")(repro.repro)
app.add_typer(cache.app, name="cache")
app.add_typer(server.app, name="server")
app.command(epilog="Example: tlpool stats --json")(server.stats)
app.command(epilog="Example: tlpool gpus --dump > card.toml")(gpus.gpus)
app.command(epilog="Example: tlpool doctor --address auto -g H100")(doctor.doctor)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tlpool {tlpool.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
    _verbose: options.Verbose = False,
) -> None:
    pass


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:

        display.complain(f"warning: {self.format(record)}")


def _print_help(words: list[str]) -> None:
    """Go straight to the command: parsing its groups' flags would import pydantic, and double the wait."""
    command: Any = typer.main.get_command(app)
    for word in words:
        if (command := getattr(command, "commands", {}).get(word)) is None:
            return
    command(["--help"], " ".join(["tlpool", *words]), help_option_names=_HELP)


def main() -> None:
    streams.protect()
    try:
        _run()
    except SetupError as error:
        _refuse(str(error))
    except SystemExit as end:
        if fault := streams.fault():
            _refuse(fault, end.code or 2)
        raise


def _run() -> None:
    if len(sys.argv) > 2 and sys.argv[-1] in _HELP:
        _print_help(sys.argv[1:-1])
    log.addHandler(_Warnings(logging.WARNING))
    log.propagate = False
    if os.environ.get("TLPOOL_LOG") and sys.argv[1:] not in ([], *([word] for word in _HELP)):
        from tlpool.core import debug_log

        debug_log.start()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if sys.argv[1:3] == ["run", "--"] and sys.argv[3:]:  # parsing flags would delay the program by 0.2 s
        run.run(sys.argv[3:])
    app(prog_name="tlpool")


def _refuse(message: str, status: int | str = 2) -> NoReturn:

    display.complain(f"error: {message}")
    sys.exit(status)
