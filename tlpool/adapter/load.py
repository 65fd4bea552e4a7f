"""Loading a built kernel into the caller."""

from pathlib import Path
from typing import Any

from tlpool.core.request import Request


def load(request: Request, entry: Path) -> Any:
    """Reads that entry, wherever TileLang's own cache is, and never compiles."""
    from tlpool.adapter import keys
    from tlpool.adapter.releases import versions

    cache, (func, out_idx, *_), options = keys.to_call(request)
    return versions.load_entry(cache, request.key, entry, func=func, out_idx=out_idx, **options)
