"""`tlpool server` and `tlpool stats`."""

import time
from typing import Annotated

import typer

from tlpool.cli import display, options, units
from tlpool.errors import errors_named
from tlpool.wording import counted

app = typer.Typer(
    help="Look after the server that builds for `tlpool run`.",
    epilog="Example: tlpool server status",
    no_args_is_help=True,
    rich_markup_mode=None,
    callback=options.of_a_group,
)


@app.command(epilog="Example: tlpool server status")
def status(
    _verbose: options.Verbose = False,
) -> None:
    """List the servers that are running."""
    from tlpool.server import folder, running

    servers = running.servers()
    for server in servers:
        age = units.age(time.time() - server.process.create_time())
        display.say(f"Server {server.process.pid}: up for {age}, {units.size(server.memory())}")
        shown = {name: server.described.get(name) for name in ("python", "tilelang", "nvcc", "address")}
        display.table(
            [("", name, value) for name, value in (shown | {"socket": server.socket}).items() if value]
        )
    display.say(f"The log is {folder.path() / folder.LOG}." if servers else "No server is running.")


@app.command(epilog="Example: tlpool server stop")
def stop(
    _verbose: options.Verbose = False,
) -> None:
    """Stop the servers. A program that waits for one compiles by itself."""
    from tlpool.server import running

    servers = running.servers()
    for server in servers:
        server.stop()
    print(f"Stopped {counted(len(servers), 'server')}." if servers else "No server is running.")


def stats(
    as_json: Annotated[bool, typer.Option("--json", help="Print the counts as JSON.")] = False,
    zero: Annotated[bool, typer.Option("--zero", help="Print the counts, and set them to zero.")] = False,
    _verbose: options.Verbose = False,
) -> None:
    """Count what became of the kernels that programs asked for under `tlpool run`."""
    import msgspec

    from tlpool.server import counts, folder

    with errors_named(folder.path()):
        found = counts.read(zero)
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(found)).decode())
        return
    rows = [
        ("hits", found.hits),
        ("misses", found.misses),
        ("  built", found.built),
        ("  shared", found.shared),
        ("  timeouts", found.timeouts),
        ("  fallbacks", found.fallbacks),
        *((f"    {reason}", count) for reason, count in sorted(found.fallback_reasons.items())),
        ("built ahead", found.built_ahead),
    ]
    display.table(
        [*((name, f"{count:,}") for name, count in rows), ("waited", f"{found.seconds_waited:.1f} s")]
    )
