"""The flags that commands share."""

import enum
from pathlib import Path
from typing import Annotated

from typer import Option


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


Gpus = Annotated[
    list[str] | None,
    Option(
        "--gpu",
        "-g",
        metavar="GPU",
        help="A GPU name, architecture or profile file. May be repeated.",
        autocompletion=gpu_names,
    ),
]
CacheDir = Annotated[
    str | None,
    Option(metavar="DIR", help="TileLang's cache. Default: TILELANG_CACHE_DIR, else ~/.tilelang/cache."),
]
Address = Annotated[
    str | None, Option(metavar="HOST:PORT", help="A Ray cluster to join, or 'auto'. Default: RAY_ADDRESS.")
]
Workers = Annotated[
    int | None,
    Option("--workers", "-j", min=1, metavar="N", help="Compiles at once. Default: the cores at hand."),
]
Timeout = Annotated[
    float | None, Option(metavar="SECONDS", help="Each job's deadline. Default: the sweep's, else 300.")
]
ReportFile = Annotated[
    list[Path] | None,
    Option("--report", metavar="FILE", help="Write a report: .json, .csv or .html. May be repeated."),
]
Batch = Annotated[bool, Option("--batch/--no-batch", help="Let kernels share an nvcc run.")]
Placement = Annotated[
    PlacementChoice,
    Option(
        case_sensitive=False, help="Ray nodes to use: of the GPU type or with no GPU; of the type only; all."
    ),
]
Wait = Annotated[
    float, Option(min=0, metavar="SECONDS", help="If no Ray node fits, wait this long for an autoscaler.")
]
Replicate = Annotated[
    bool, Option("--replicate", help="Also install entries on every Ray node of their GPU type.")
]
