"""Starting points for a search, from a user's function: configs, or the hints of TileLang's carver."""

import itertools
import json
import math
from collections.abc import Mapping
from typing import Any

from tlpool.core.measurement import MAX_HINTS

_CARVED = 8
_WARP = 32


def read(returned: Any) -> tuple[dict[str, Any], ...]:
    if hasattr(returned, "recommend_hints"):  # a template
        returned = returned.recommend_hints(topk=_CARVED) or ()
    if not isinstance(returned, list | tuple):
        raise TypeError(f"`hints` must return a list or a carver template, not a {type(returned).__name__}.")
    hints = itertools.islice(returned, MAX_HINTS)
    plain = [dict(hint) if isinstance(hint, Mapping) else _as_config(hint) for hint in hints]
    return tuple(json.loads(json.dumps(plain, default=str)))


def _as_config(hint: Any) -> dict[str, Any]:
    """Under each name that kernels commonly give these parameters. A search ignores the names it lacks."""
    if not hasattr(hint, "rstep"):
        raise TypeError(f"A hint must be a dictionary or one of the carver's, not a {type(hint).__name__}.")
    config: dict[str, Any] = {}
    for letter, size in [*zip("mn", hint.block[-2:], strict=False), *zip("k", hint.rstep, strict=False)]:
        names = (f"b{letter}", f"block_{letter}", f"block_{letter.upper()}", f"BLOCK_{letter.upper()}")
        config.update(dict.fromkeys(names, int(size)))
    if hint.use_tc:
        threads = math.prod(hint.block) // math.prod(hint.warp) * _WARP
    else:
        threads = math.prod(hint.thread) * math.prod(hint.reduce_thread)
    config.update(dict.fromkeys(("threads", "thread_num", "num_threads"), int(threads)))
    config.update(dict.fromkeys(("stages", "num_stages"), int(hint.pipeline_stage)))
    return config
