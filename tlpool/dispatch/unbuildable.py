"""The `@autotune` configs that do not compile. No cache can hold them, so `check` must not wait for them.

They are listed in the note of a config that was built, which goes wherever that entry goes.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from tlpool.cache import notes
from tlpool.cache.store import Cache, CacheError
from tlpool.core.recording import Recorded
from tlpool.results import Artifact, Result, headline

# Failures that mending the machine cures. Older notes hold some, so they are also ignored when read.
_OF_THE_MACHINE = re.compile(
    r"No space left|quota exceeded|cannot be (written|read|moved)|was cleared|cut short|is not whole"
    r"|could not (write|save)|saved no cache entry|memory limit|MemoryError|bad_alloc|[oO]ut of memory"
    r"|\[Errno \d+\]|No such file|cannot open source file|Permission denied|needs hipcc|another key"
    r"|ImportError|ModuleNotFoundError|failed with no message|recorded while"
)


def tuner_of(result: Result) -> str | None:
    """The recorded `@autotune` call that a result is one config of."""
    kernel = result.job.kernel
    return kernel.kernel.tuner if isinstance(kernel, Recorded) else None


def note(cache: Cache, results: Sequence[Result]) -> None:
    for configs in _families(results):
        causes = {c.key: headline(c.error) for c in configs if c.key and c._rejected and _lasts(c.error)}
        built = next((c.key for c in configs if c.ok), None)
        if causes and built and (known := notes.read(cache, built)):
            with contextlib.suppress(CacheError):  # `check` then reports a miss, which errs on the safe side
                notes.write(cache, msgspec.structs.replace(known, unbuildable=known.unbuildable | causes))


def causes(cache: Cache, hits: Iterable[str]) -> dict[str, str]:
    """By key, why the configs beside these were not built."""
    known = filter(None, (notes.read(cache, key) for key in hits))
    return {key: cause for each in known for key, cause in each.unbuildable.items() if _lasts(cause)}


def _lasts(cause: str | None) -> bool:
    return not _OF_THE_MACHINE.search(cause or "")


def _families(results: Sequence[Result]) -> Iterator[list[Artifact]]:
    recorded: dict[tuple[str, str], list[Artifact]] = {}
    for result in results:
        if tuner := tuner_of(result):
            recorded.setdefault((result.gpu, tuner), []).extend(result.artifacts)
        elif result.ok:
            yield [artifact for artifact in result.artifacts if artifact.config is not None]
    yield from recorded.values()
