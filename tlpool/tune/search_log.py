"""The configs that a guided search asked for. A rerun asks for them first, and so resumes."""

import contextlib
import hashlib

import msgspec

from tlpool.cache import notes
from tlpool.cache.store import OWN_FOLDER, Cache, CacheError

FORMAT_VERSION = 1


class Asked(msgspec.Struct):
    config: dict[str, str]  # each value as text
    key: str | None = None  # of its kernel, once that is known


class _LogRecord(msgspec.Struct):
    version: int
    asked: list[Asked]


class SearchLog:
    def __init__(self, cache: Cache, *identity: object) -> None:
        name = hashlib.sha256(ascii(identity).encode()).hexdigest()
        self._cache, self._path = cache, f"{OWN_FOLDER}/searches-v{FORMAT_VERSION}/{name}.json"

    def read(self) -> list[Asked]:
        """Damage counts as absence."""
        for root in self._cache.roots:
            with contextlib.suppress(OSError, ValueError, msgspec.DecodeError, RecursionError):
                return msgspec.json.decode((root / self._path).read_bytes(), type=_LogRecord).asked
        return []

    def write(self, asked: list[Asked]) -> None:
        with contextlib.suppress(CacheError):  # saving the trials fails too, and warns
            notes.put(self._cache, self._path, msgspec.json.encode(_LogRecord(FORMAT_VERSION, asked)))
