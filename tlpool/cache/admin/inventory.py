"""What a cache holds. Only paths of a known shape count, so nothing else in a root is ever touched."""

import contextlib
import enum
import fnmatch
import os
import re
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from tlpool.cache import entries, failures, notes
from tlpool.cache.admin import parallel
from tlpool.cache.store import OWN_FOLDER, YOUNG_SECONDS, Cache, CacheError
from tlpool.core.messages import Entry
from tlpool.errors import SetupError

PRUNED = ".pruned-"  # starts the name of an entry that is being deleted


class ItemKind(enum.Enum):
    """Each with its name for one, and for several."""

    KERNEL = "kernel", "kernels"
    TUNED = "tuning result", "tuning results"
    TRIAL = "saved trial", "saved trials"
    SEARCH = "search log", "search logs"
    BINARY = "device binary", "device binaries"
    NOTE = "note", "notes"
    DAMAGED = "entry set aside", "entries set aside"
    FAILURE = "saved failure", "saved failures"
    UNFINISHED = "unfinished write", "unfinished writes"

    def count(self, number: int) -> str:
        return f"{number:,} {self.value[number != 1]}"


OF_TUNING = (ItemKind.TRIAL, ItemKind.SEARCH)
OWN_FILES = (ItemKind.NOTE, *OF_TUNING)
LEFTOVERS = (ItemKind.DAMAGED, ItemKind.FAILURE, ItemKind.UNFINISHED)

_PLATFORM, _KEY = r"\w{1,30}-[\w.-]{1,50}", "[0-9a-f]{64}"
_VERSION = r"\d[\w.-]{0,99}"
# A kind, a glob for the folders that hold it, and its paths.
_PLACES = [
    (kind, folders, re.compile(pattern, re.ASCII))
    for kind, folders, pattern in (
        (ItemKind.KERNEL, "[0-9]*/*-*/kernels", rf"{_VERSION}/{_PLATFORM}/kernels/{_KEY}"),
        (ItemKind.TUNED, f"[0-9]*/*-*/{entries.TUNED}", rf"{_VERSION}/{_PLATFORM}/{entries.TUNED}/{_KEY}"),
        (ItemKind.BINARY, "[0-9]*/*-binaries", rf"{_VERSION}/\w{{1,20}}-binaries/{_KEY}(\.\w{{1,20}})?"),
        (ItemKind.NOTE, notes.FOLDER, rf"{notes.FOLDER}/{_KEY}"),
        (ItemKind.TRIAL, f"{OWN_FOLDER}/trials-v*", rf"{OWN_FOLDER}/trials-v\d{{1,9}}/{_KEY}\.json"),
        (ItemKind.SEARCH, f"{OWN_FOLDER}/searches-v*", rf"{OWN_FOLDER}/searches-v\d{{1,9}}/{_KEY}\.json"),
        (ItemKind.DAMAGED, f"{OWN_FOLDER}/damaged", rf"[^/]+/[^/]+/{_KEY}\.[\w.]+"),
        (ItemKind.FAILURE, f"{OWN_FOLDER}/failures-v*", rf"[^/]+/[^/]+/[0-9a-f]+\{failures.SUFFIX}"),
        (ItemKind.UNFINISHED, f"{OWN_FOLDER}/staging", r"[^/]+/[^/]+/[\w.-]*[0-9a-f]{32}"),
        (ItemKind.UNFINISHED, "[0-9]*/*-*/.staging", rf"[^/]+/[^/]+/\.staging/{_KEY}_\w+"),
        (ItemKind.UNFINISHED, "[0-9]*/.staging/*-binaries", rf"[^/]+/\.staging/[^/]+/{_KEY}\.[\w.]+"),
    )
]
_KERNELS_FOLDER = re.compile(r"/\d+\.\d[\w.-]*/linux-\w+/kernels$")
_BEING_DELETED = re.compile(rf"{re.escape(PRUNED)}[0-9a-f]{{32}}")


class Item(NamedTuple):
    kind: ItemKind
    root: Path
    path: str  # relative to the root
    size: int
    written: float

    @property
    def key(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def tilelang(self) -> str | None:
        """The version that wrote it, as its folder spells it. None for tlpool's own files."""
        return None if (top := self.path.partition("/")[0]) == OWN_FOLDER else top

    @property
    def location(self) -> Path:
        return self.root / self.path


class Contents(NamedTuple):
    items: list[Item]
    unreadable: list[str]  # a message for each folder that hides its part


class _TrialKeys(msgspec.Struct):
    results: dict[str, msgspec.Raw]  # by kernel key


class _AskedKey(msgspec.Struct):
    key: str | None = None


class _SearchKeys(msgspec.Struct):
    asked: list[_AskedKey]


def kind_of(path: str) -> ItemKind | None:
    """None for a path that is no part of a cache's contents."""
    fitting = (kind for kind, _, pattern in _PLACES if kind not in LEFTOVERS and pattern.fullmatch(path))
    return next(fitting, None)


def scan(cache: Cache) -> Contents:
    """Root by root. An entry that is in two roots comes twice."""
    roots = [root for root in dict.fromkeys(cache.roots) if os.path.isdir(root)]
    if not roots:
        raise SetupError(
            f"There is no cache at {' or '.join(map(str, cache.roots))}. "
            "Name one with --cache-dir or TILELANG_CACHE_DIR."
        )
    walk = _CacheWalk()
    items = [item for root in roots for item in walk.items(root)]
    for root in () if items else roots:
        refuse_inner_folder(root)
    return Contents(items, list(walk.unreadable.values()))


def refuse_inner_folder(root: Path) -> None:
    with contextlib.suppress(OSError):
        for folder in (root, root / "kernels", *root.glob("*-*/kernels")):
            if _KERNELS_FOLDER.search(str(folder)) and folder.is_dir():
                raise SetupError(
                    f"{root} is a folder inside a cache. Name the one above TileLang's version number."
                )


def read(cache: Cache, item: Item) -> Entry | None:
    """None if it has gone since the scan. One of tlpool's own files is an entry of one file."""
    place = item.location

    def attempt() -> Entry:
        is_own = item.kind in OWN_FILES
        if not (place.is_file() if is_own or entries.is_lone_file(item.path) else place.is_dir()):
            place.lstat()  # raises if it has gone
            return Entry(item.path, {})
        files = {item.key: place.read_bytes()} if is_own else entries.read(item.root, item.path).files
        return Entry(item.path, {name: data for name, data in files.items() if not name.startswith(".")})

    try:
        return cache.retrying(attempt)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise CacheError(f"{place} cannot be read: {error.strerror}.") from None


def examine(cache: Cache, item: Item) -> tuple[Entry | None, str | None]:
    """The item's files if it is whole, else what is wrong with it. Neither if it has gone."""

    def attempt() -> tuple[Entry | None, str | None]:
        entry = read(cache, item)
        problem = entry and damage(item.kind, entry)
        return (None, problem) if problem else (entry, None)

    first = attempt()
    if not first[1]:
        return first
    # One that was pruned in mid-read only looks damaged, and so does one whose files NFS shows late.
    late = time.time() - item.written < YOUNG_SECONDS
    return cache.retrying(attempt, lambda found: not (late and "missing" in (found[1] or "")))


def damage(kind: ItemKind, entry: Entry) -> str | None:
    if not entry.files:
        return "it is empty, or the wrong kind of file"
    if kind not in OWN_FILES:
        return entries.damage(entry)
    key = entry.path.rpartition("/")[2]
    data = entry.files[key] if entry.files.keys() == {key} else b""
    if kind in OF_TUNING:
        is_whole = bool(data) if is_newer(entry.path) else kernels_named(kind, data) is not None
        return None if is_whole else "it cannot be understood"
    if (note := notes.decode(data)) is None:
        return "it cannot be understood"
    request = note.request
    paths = (request.entry, *request.alias_entries)
    if (
        request.key != key
        or not paths[0].endswith(key)
        or any(kind_of(p) is not ItemKind.KERNEL for p in paths)
    ):
        return "it is about another entry"
    return None


def is_newer(path: str) -> bool:
    """Of a saved trial or a search log: whether its folder is of a format that only a later tlpool reads."""
    return not path.split("/")[1].endswith("-v1")


def kernels_named(kind: ItemKind, data: bytes) -> set[str] | None:
    """The keys that a saved trial or a search log is about. None if it is damaged."""
    try:
        if kind is ItemKind.SEARCH:
            return {each.key for each in msgspec.json.decode(data, type=_SearchKeys).asked if each.key}
        return set(msgspec.json.decode(data, type=_TrialKeys).results) or None
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None


class _CacheWalk:
    """`Path.glob` would take a folder that may not be read for an empty one."""

    def __init__(self) -> None:
        self.unreadable: dict[Path, str] = {}

    def items(self, root: Path) -> Iterator[Item]:
        def measure(path: str) -> tuple[int, float] | OSError:
            try:
                return _measure(f"{root}/{path}")
            except OSError as error:
                return error

        kinds = dict(self._paths(root))
        for (path, kind), measured in zip(
            kinds.items(), parallel.in_forks(measure, list(kinds)), strict=True
        ):
            if isinstance(measured, OSError):
                self._note((root / path).parent, measured)
            else:
                yield Item(kind, root, path, *measured)

    def _paths(self, root: Path) -> Iterator[tuple[str, ItemKind]]:
        for kind, folders, pattern in _PLACES:
            for folder in self._folders(root, folders.split("/")):
                prefix = folder.relative_to(root).as_posix()
                for name in self._names(folder):
                    path, deleted = f"{prefix}/{name}", _BEING_DELETED.fullmatch(name)
                    if deleted or pattern.fullmatch(path):
                        yield path, ItemKind.UNFINISHED if deleted else kind

    def _folders(self, folder: Path, globs: list[str]) -> Iterator[Path]:
        if not globs:
            yield folder
            return
        for name in fnmatch.filter(self._names(folder), globs[0]):
            yield from self._folders(folder / name, globs[1:])

    def _names(self, folder: Path) -> list[str]:
        try:
            return sorted(os.listdir(folder))
        except OSError as error:
            self._note(folder, error)
            return []

    def _note(self, folder: Path, error: OSError) -> None:
        if not isinstance(error, FileNotFoundError | NotADirectoryError):
            self.unreadable[folder] = f"{folder} cannot be read: {error.strerror}."


def _measure(path: str) -> tuple[int, float]:
    status = os.lstat(path)
    if not stat.S_ISDIR(status.st_mode):
        return status.st_size, status.st_mtime
    try:
        return sum(_measure(f"{path}/{name}")[0] for name in os.listdir(path)), status.st_mtime
    except OSError:  # reading it will say why
        return 0, status.st_mtime
