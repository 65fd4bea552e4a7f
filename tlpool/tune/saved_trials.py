"""Trials on disk, one file each, so that a sweep which is killed at any moment loses only the one in hand."""

import functools
import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec

from tlpool.cache import notes
from tlpool.cache.store import OWN_FOLDER, Cache, CacheError
from tlpool.core.measurement import Card, Measurement
from tlpool.errors import log
from tlpool.results import TrialStatus

FORMAT_VERSION = 1  # also raise it when checking or timing changes so that old trials would mislead


class TrialRecord(msgspec.Struct, frozen=True):
    """One kernel's trial, or the final of several."""

    version: int
    model: str
    driver: str
    final: bool
    deadline: float
    results: dict[str, Measurement]  # by kernel key


class SavedTrials:
    def __init__(
        self, cache: Cache, card: Card, fingerprint: str, deadline: float, contexts: Mapping[str, bytes] = {}
    ) -> None:
        """`contexts` has the build context of each kernel whose key does not settle its binary."""
        self._contexts = contexts
        self._cache, self._card, self._fingerprint = cache, card, fingerprint
        self._deadline = min(deadline, 1e9)  # JSON has no infinity
        self._warn_once = functools.cache(log.warning)

    def read(self, keys: Iterable[str], final: bool = False) -> dict[str, Measurement] | None:
        """Damage counts as absence, as does a transient failure or a timeout under a shorter deadline."""
        wanted = set(keys)
        for root in self._cache.roots:
            try:
                record = msgspec.json.decode(self._file(root, wanted, final).read_bytes(), type=TrialRecord)
            except (OSError, ValueError, msgspec.DecodeError):
                continue
            statuses = {ran.status for ran in record.results.values()}
            timed = all(ran.samples for ran in record.results.values() if ran.status is TrialStatus.OK)
            hasty = TrialStatus.TIMEOUT in statuses and record.deadline < self._deadline
            transient = any(ran.is_transient for ran in record.results.values())
            if record.results.keys() == wanted and timed and not hasty and not transient:
                return record.results
        return None

    def write(self, results: dict[str, Measurement], final: bool = False) -> None:
        record = TrialRecord(
            FORMAT_VERSION, self._card.model, self._card.driver, final, self._deadline, results
        )
        try:
            notes.put(self._cache, str(self._file(Path(), results, final)), msgspec.json.encode(record))
        except CacheError as error:  # the sweep itself can still finish
            self._warn_once(f"Trials cannot be saved. {error}")

    def _file(self, root: Path, keys: Iterable[str], final: bool) -> Path:
        identity = (sorted(keys), final, self._card.model, self._card.driver, self._fingerprint)
        contexts = b"".join(self._contexts.get(key, b"") for key in identity[0])
        name = hashlib.sha256(msgspec.json.encode(identity) + contexts).hexdigest()
        return root / OWN_FOLDER / f"trials-v{FORMAT_VERSION}" / f"{name}.json"
