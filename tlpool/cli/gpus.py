"""`tlpool gpus`."""

from typing import Annotated

import typer

from tlpool.cli import display, options


def gpus(
    dump: Annotated[bool, typer.Option("--dump", help="Print a profile of this machine's GPU.")] = False,
    _verbose: options.Verbose = False,
) -> None:
    """List the GPU profiles, or write one from a real card."""
    if dump:
        from tlpool.adapter.simulated_gpu import dump as card

        print(card.dump().to_toml(), end="")
        return

    from tlpool.core.gpus import shipped

    figures = ("multi_processor_count", "shared_memory_per_block_optin", "name")
    rows = [(p.name, p.arch, *map(p.properties.get, figures), ", ".join(p.labels) or None) for p in shipped()]
    display.table([("name", "arch", "SMs", "shared memory", "card", "Ray labels"), *rows])
