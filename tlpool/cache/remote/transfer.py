"""`push` and `pull`: many entries at once. Each raises RemoteError if the remote fails."""

import contextlib
import functools
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from tlpool.cache import entries, inspection, notes, publishing
from tlpool.cache.admin import parallel
from tlpool.cache.admin.inventory import Item, ItemKind
from tlpool.cache.admin.packing import Transfer
from tlpool.cache.remote import names, runtimes, store
from tlpool.cache.remote.objects import ObjectRefused, Packed
from tlpool.cache.remote.settings import THREADS
from tlpool.cache.remote.store import RemoteStore, Stored
from tlpool.cache.store import Cache, CacheError
from tlpool.core import build_context, gpus
from tlpool.core.build_context import BuildContext
from tlpool.core.gpus import Profile
from tlpool.core.messages import Entry
from tlpool.core.request import Request

_PUBLISHERS = 4  # more would spend their time passing the interpreter's lock
_NOTES_HELD = 1000
_Moved = TypeVar("_Moved")


class WantedKernel(NamedTuple):
    label: str
    request: Request
    tuner: str | None  # the configs of one `@autotune` call share this


class _Unsuitable(Exception):
    """What the remote has is whole, and is not for this machine. Says why, as a clause."""


def push(cache: Cache, items: Sequence[Item], remote: RemoteStore, stale: Set[str]) -> Transfer:
    """An entry with no record of its context goes up as a plain one, so not if anything says otherwise.

    `stale` are the keys that a source asks for in another context than their entries'.
    """
    contexts: dict[str, set[bytes | None]] = {}  # the kernels' files, by source mark. None if not known

    def add_kernel(path: str) -> bool:
        entry, note = packed = store.from_cache(cache, path)
        is_doubted = path.rpartition("/")[2] in stale or bool(note and not note.request.context.is_plain)
        context = entry.files.get(build_context.FILE, None if is_doubted else b"")
        contexts.setdefault(names.source_mark(entry), set()).add(context)
        if context is None:
            raise CacheError(
                f"{path}: it was asked for with a header, callback or variable that it has no record of. "
                "`tlpool warm` rebuilds it."
            )
        return remote.add(packed, may_be_there=True)

    def add_tuning_result(path: str) -> bool:
        entry = store.from_cache(cache, path).entry
        if build_context.FILE not in entry.files and not inspection.tuned_by_tlpool(entry):
            # TileLang's own tuner copies its winner without the context, and does not name it.
            context, *others = contexts.get(names.source_mark(entry), {b""})
            if others or context is None:
                raise CacheError(f"{path}: the build context of its winner is not known.")
            entry = Entry(path, {**entry.files, build_context.FILE: context}) if context else entry
        return remote.add(Packed(entry), may_be_there=True)

    moved = Transfer()
    for kind, add in ((ItemKind.KERNEL, add_kernel), (ItemKind.TUNED, add_tuning_result)):
        _move_all(kind, add, {item.path: item.path for item in items if item.kind is kind}, moved)
    return moved


class Pull:
    """What the cache has stays, unless it is damaged or stale."""

    def __init__(self, cache: Cache, remote: RemoteStore, types: Sequence[Profile]) -> None:
        """Tuning results are taken for the GPU `types`, or with none for any."""
        self._cache, self._remote, self._types = cache, remote, types
        self._held: set[str] = set()  # the kernels that the cache now has
        self._notes: list[notes.Note] = []
        self._publishing = threading.Semaphore(_PUBLISHERS)
        self.moved = Transfer()

    def wanted(self, kernels: Sequence[WantedKernel]) -> None:
        """As in a job, one config that is there excuses the others of its `@autotune` call."""
        distinct = {each.request.entry: each for each in kernels}.values()
        self._kernels(self._request, {each.label: each.request for each in distinct})
        lacking = {each.label: each.tuner for each in distinct if each.request.entry not in self._held}
        excused = {each.tuner for each in distinct if each.label not in lacking} - {None}
        self.moved.left_out += [
            f"{label}: {reason}."
            for label, reason in self.moved.unsuitable.items()
            if lacking[label] not in excused
        ]
        self.moved.unsuitable.clear()
        if not self._remote.settings.is_web:
            folders = {f"{path.rsplit('/', 2)[0]}/{entries.TUNED}" for path in self._held}
            listed = (each for folder in sorted(folders) for each in self._remote.list(folder))
            self._tuning_results(each for each in listed if each.name.source_mark in self._winners)

    def everything(
        self, tilelang: str | None, platform: str, here: Callable[[BuildContext], BuildContext]
    ) -> None:
        """`here` gives this machine's counterpart of an entry's build context."""
        listed = [
            each for each in self._remote.list(tilelang or "") if each.name.path.split("/")[1] == platform
        ]
        kernels = _by_path(each for each in listed if each.name.kind is ItemKind.KERNEL)
        self._kernels(functools.partial(self._kernel, here), kernels)
        self._tuning_results(each for each in listed if each.name.kind is ItemKind.TUNED)

    def _kernels(self, move: Callable[[_Moved], bool], tasks: Mapping[str, _Moved]) -> None:
        waiting = iter(tasks.items())
        while some := dict(itertools.islice(waiting, _NOTES_HELD)):
            try:
                _move_all(ItemKind.KERNEL, move, some, self.moved)
            finally:
                notes.write_all(self._cache, self._notes)
                self._notes.clear()

    def _publish(self, packed: Packed) -> None:
        with self._publishing:
            self._cache.publish(packed.entry)
        if packed.note:
            self._notes.append(packed.note)

    def _request(self, request: Request) -> bool:
        is_new = not self._cache.find(request.entry, request.context)
        if is_new:
            if (packed := self._remote.find(request)) is None:
                raise _Unsuitable("the remote has no entry for it that suits this machine")
            self._publish(packed)
        else:
            self._cache.make_tilelangs_folders(request.entry)
        publishing.publish_aliases(self._cache, request, request.context)
        self._held.add(request.entry)
        return is_new

    def _kernel(self, here: Callable[[BuildContext], BuildContext], copies: list[Stored]) -> bool:
        """With no request to go by, all of an entry's build context must be known to hold here."""

        def objection(entry: Entry) -> str | None:
            built = inspection.context(entry)
            wanted = here(built)
            if built.callbacks or wanted.headers.keys() != built.headers.keys():
                return (
                    "it was built with a callback, or a header that is not here. Name its source to pull it"
                )
            wanted = replace(wanted, nvcc=None) if entries.has_nvcc_in_key(entry) else wanted
            return next(iter(wanted.differences(built)), None)

        path = copies[0].name.path
        found = self._cache.examine(path)
        is_new = not found or bool(found.damage)
        if (
            found and not found.damage and found.context.headers
        ):  # only then can this machine tell a stale one
            is_new = bool(here(found.context).differences(found.context))
            copies = [each for each in copies if not each.name.is_plain] if is_new else copies
        if is_new:
            # One with no record of its context may be stock TileLang's, and so comes last.
            copies = sorted(copies, key=lambda each: each.name.is_plain)
            self._publish(next(self._usable(copies, objection)))
        self._held.add(path)
        return is_new

    def _tuning_results(self, listed: Iterable[Stored]) -> None:
        _move_all(ItemKind.TUNED, self._tuning_result, _by_path(listed), self.moved)

    def _tuning_result(self, copies: list[Stored]) -> bool:
        """The newest winner of a whole space, or failing that of a part.

        TileLang's key does not tell one card from another, so a cache can hold only one's.
        """
        if self._cache.find(copies[0].name.path):
            return False
        models: set[str] = set()
        newest: dict[bool, Packed] = {}  # by whether it is partial
        for each in self._usable(sorted(copies, key=lambda each: -each.written), self._tuning_objection):
            if mark := inspection.tuned_by_tlpool(each.entry):
                models.add(mark.model)
            newest.setdefault(bool(mark and mark.tried), each)
        if len(models) > 1:
            raise _Unsuitable(f"it was tuned on {' and on '.join(sorted(models))}. Choose with -g")
        self._publish(newest.get(False) or newest[True])
        return True

    def _tuning_objection(self, entry: Entry) -> str | None:
        mark, built = inspection.tuned_by_tlpool(entry), inspection.context(entry)
        if mark and self._types and not any(_is_model(mark.model, entry, each) for each in self._types):
            return f"it was tuned on {mark.model}"
        winners = self._winners.get(names.source_mark(entry), {})
        contexts = [winners[mark.key]] if mark and mark.key in winners else list(winners.values())
        if any(each.differences(built) or built.differences(each) for each in contexts or [BuildContext()]):
            return "its copy of the winner was built in another context"
        return None

    def _usable(self, copies: Sequence[Stored], objection: Callable[[Entry], str | None]) -> Iterator[Packed]:
        """At least one, or it raises."""
        problem: Exception | None = _Unsuitable("the remote has no entry for it that suits this machine")
        for each in copies:
            try:
                if (packed := self._remote.read(each.name)) is None:
                    continue
                if lacking := runtimes.lacking(packed.entry):
                    raise _Unsuitable(f"its library needs {', '.join(lacking)}, which this machine lacks")
                if reason := objection(packed.entry):
                    raise _Unsuitable(reason)
            except (ObjectRefused, _Unsuitable) as error:
                problem = problem and error
                continue
            problem = None
            yield packed
        if problem:
            raise problem

    @functools.cached_property
    def _winners(self) -> dict[str, dict[str, BuildContext]]:
        """The build contexts of the kernels in hand, by source mark and key."""
        found: dict[str, dict[str, BuildContext]] = defaultdict(dict)
        for path in self._held:
            with contextlib.suppress(CacheError):
                entry = self._cache.read(path)
                found[names.source_mark(entry)][path.rpartition("/")[2]] = inspection.context(entry)
        return found


def _move_all(
    kind: ItemKind, move: Callable[[_Moved], bool], tasks: Mapping[str, _Moved], moved: Transfer
) -> None:
    """`tasks` are by label, and `move` says whether the other side lacked the entry."""

    def attempt(label: str) -> bool | Exception:
        try:
            return move(tasks[label])
        except (CacheError, ObjectRefused, _Unsuitable) as error:
            return error

    for label, outcome in zip(tasks, parallel.in_threads(attempt, tasks, THREADS), strict=True):
        if isinstance(outcome, _Unsuitable):
            moved.unsuitable[label] = str(outcome)
        elif isinstance(outcome, ObjectRefused):
            moved.left_out.append(f"{label}: the remote's object is refused, since {outcome}.")
        elif isinstance(outcome, CacheError):
            moved.left_out.append(str(outcome))
        else:
            (moved.counts if outcome else moved.present)[kind] += 1


def _by_path(listed: Iterable[Stored]) -> dict[str, list[Stored]]:
    found = defaultdict(list)
    for each in listed:
        found[each.name.path].append(each)
    return found


def _is_model(model: str, entry: Entry, profile: Profile) -> bool:
    if profile.kind == "c":
        return inspection.gpu(entry) == "cpu"
    known = gpus.find(model)
    return model == profile.properties.get("name") or bool(known and known.name == profile.name)
