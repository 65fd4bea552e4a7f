"""`tlpool doctor`."""

import typer

from tlpool.cli import options
from tlpool.wording import printable


def doctor(
    gpu: options.Gpus = None,
    cache_dir: options.CacheDir = None,
    address: options.Address = None,
    placement: options.Placement = options.PlacementChoice.DEFAULT,
    _verbose: options.Verbose = False,
) -> None:
    """Test this machine, or every node of a cluster, and say what to do about each fault.

    It also shows each setting, and where its value came from. Exits with 1 if it finds a fault.
    """
    from tlpool.cli import display
    from tlpool.commands import doctor
    from tlpool.core import gpus

    found = doctor.examine([gpus.resolve(name) for name in gpu or ()], cache_dir, address, placement.value)
    rows: list[tuple[object, ...]] = [
        ("node", "label", "GPU", "cores", "TileLang", "nvcc", "machine", "glibc", "self-test", "builds for")
    ]
    for row in found.rows:
        tools = row.facts.toolchain if row.facts else None
        versions = (tools.tilelang, tools.nvcc, tools.machine, tools.glibc) if tools else (None,) * 4
        card = row.facts.card if row.facts else None
        self_test = "failed" if row.self_test_error else "ok"
        node = row.node.name, row.node.label, card, row.node.cores
        rows.append((*node, *versions, self_test, ", ".join(row.gpus) or None))
    display.table(rows)
    for lines, names in found.modes().items():
        print(printable("\n  ".join([f"\nOn {', '.join(names)}:", *lines])))
    print()
    display.table([("setting", "value", "from"), *found.settings])
    print()
    print(printable("\n".join(found.faults)) or "All is well.")
    raise typer.Exit(int(bool(found.faults)))
