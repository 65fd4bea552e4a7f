"""The one place that looks into a cache and publishes entries to it."""

import contextlib
import errno
import functools
import os
import re
import shutil
import stat
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

from tlpool.cache import entries, inspection
from tlpool.core import build_context
from tlpool.core.messages import Entry
from tlpool.core.retry import UNSEEN, CacheRetry
from tlpool.errors import SetupError

OWN_FOLDER = "tlpool"  # beside TileLang's version folders
DEFAULT_ROOT = "~/.tilelang/cache"
STALE_SECONDS = 3600  # as TileLang: another machine may be writing a younger one
YOUNG_SECONDS = 60  # NFS may hide another machine's files for this long


class CacheError(Exception):
    """An entry cannot be read or written. Whatever is there was left alone."""


class Found(NamedTuple):
    root: Path
    path: Path
    damage: str | None
    context: build_context.BuildContext = build_context.BuildContext()


def roots_from(setting: str | os.PathLike[str] | None) -> tuple[Path, ...]:
    """The roots in a path list like TILELANG_CACHE_DIR: all are read, and the first is written."""
    if setting is None:
        setting = os.environ.get("TILELANG_CACHE_DIR", DEFAULT_ROOT)
    parts = os.fspath(setting).split(os.pathsep)
    if not all(parts):
        raise SetupError(f"The cache directory {os.fspath(setting)!r} has an empty path in it.")
    return tuple(Path(os.path.abspath(os.path.expanduser(part))) for part in parts)


class Cache:
    def __init__(self, roots: Sequence[Path]) -> None:
        self.roots = tuple(roots)
        self.root = self.roots[0]
        self._staging = self.root / OWN_FOLDER / "staging"
        self.retrying = CacheRetry()
        self.unwritable: str | None = None

    def open(self) -> None:
        """A cache that holds kernels may be read-only. `unwritable` then says why."""
        try:
            self.open_for_writing()
        except SetupError as error:
            if not any(map(_holds_kernels, self.roots)):
                raise
            self.unwritable = str(error)

    def open_for_writing(self) -> None:
        def prepare() -> list[Path]:
            self.root.mkdir(parents=True, exist_ok=True)
            self.make_folder(self._staging)
            tempfile.TemporaryFile(dir=self._staging).close()
            return list(self._staging.iterdir())

        try:
            leftovers = self.retrying(prepare)
        except OSError as error:
            raise SetupError(
                f"The cache directory {self.root} cannot be written: {error.strerror}. "
                "Name another with --cache-dir or TILELANG_CACHE_DIR."
            ) from None
        for leftover in leftovers:
            with contextlib.suppress(OSError):
                if _writer_is_dead(leftover) or _age(leftover) > STALE_SECONDS:
                    shutil.rmtree(leftover)

    def examine(self, path: str, roots: Sequence[Path] | None = None) -> Found | None:
        """The entry that TileLang would try to load, whole or not. Changes nothing."""
        for root in self.roots if roots is None else roots:
            try:
                found = self.retrying(functools.partial(_look, root, path), _is_settled, UNSEEN)
            except OSError as error:
                raise CacheError(f"The cache entry {root / path} cannot be read: {error.strerror}.") from None
            if found:
                return found
        return None

    def find(self, path: str, context: build_context.BuildContext | None = None) -> Path | None:
        """The whole entry that TileLang would load, unless it is stale. A damaged one is moved aside."""
        found = self._find(path, self.roots)
        return found.path if found and not (context and context.differences(found.context)) else None

    def context_file(self, path: str) -> bytes:
        """An entry's build context as it is stored, which is empty for a plain one."""
        with contextlib.suppress(OSError):
            return (self._root_of(path) / path / build_context.FILE).read_bytes()
        return b""

    def missing_folder(self, path: str) -> Path | None:
        """A folder that TileLang makes before it looks for this entry, and could not make."""
        for folder in self._tilelangs_folders(path):
            there = next(each for each in (folder, *folder.parents) if os.path.exists(each))
            if there != folder and not os.access(there, os.W_OK):
                return folder
        return None

    def make_tilelangs_folders(self, path: str) -> None:
        """TileLang fails without them once the cache is read-only, as in an image that another user runs."""
        with contextlib.suppress(OSError):
            for folder in self._tilelangs_folders(path):
                self.make_folder(folder)

    def read(self, path: str) -> Entry:
        """An entry that is known to be in the cache."""
        try:
            return self.retrying(
                lambda: entries.read(self._root_of(path), path), lambda e: not entries.damage(e), UNSEEN
            )
        except OSError as error:
            raise CacheError(f"The cache entry {path} cannot be read: {error.strerror}.") from None

    def publish(self, entry: Entry, replace: bool = False) -> Path:
        """Make an entry visible in one step. Without `replace`, another of the same build context stands."""
        path = PurePosixPath(entry.path)
        if path.is_absolute() or ".." in path.parts or any("/" in name for name in entry.files):
            raise CacheError(f"The built entry {entry.path} points outside the cache.")
        if problem := entries.damage(entry):
            raise CacheError(f"The built entry {entry.path} is not whole: {problem}.")
        try:
            self.retrying(functools.partial(self._publish, entry, replace), also=UNSEEN)
        except OSError as error:
            raise CacheError(f"The cache {self.root} cannot be written: {error.strerror}.") from None
        return self.root / path

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """A new folder on the cache's file system, removed afterwards unless it was renamed."""
        self.make_folder(self._staging)
        folder = self._staging / f"{_process_space()}-{os.getpid()}-{uuid.uuid4().hex}"
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def make_folder(self, folder: Path) -> None:
        if folder.is_dir():
            return
        self.make_folder(folder.parent)
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            if self.is_shared():
                folder.chmod(0o2755 | self.root.stat().st_mode & stat.S_IWGRP)

    def is_shared(self) -> bool:
        """TileLang opens a cache to its group when the root has the SGID bit."""
        return bool(self.root.stat().st_mode & stat.S_ISGID)

    def _root_of(self, path: str) -> Path:
        return next((root for root in self.roots if os.path.lexists(root / path)), self.root)

    def _tilelangs_folders(self, path: str) -> list[Path]:
        if entries.is_binary(path):
            return []
        version, platform, *_ = path.split("/")
        folders = [self.root / version / platform / name for name in ("kernels", ".staging")]
        return folders + [self.root / "tmp"] * (entries.release(path) in ("0.1.12", "0.1.13"))

    def _find(self, path: str, roots: Sequence[Path]) -> Found | None:
        found = self.examine(path, roots)
        if found and found.damage and not entries.has_known_layout(path):
            raise CacheError(
                f"The cache entry {found.path} is of a TileLang version whose layout tlpool does not know, "
                f"so it was left alone. By the known layouts, {found.damage}."
            )
        if found and found.damage and found.root == self.root:
            self.move_aside(found.path)
            found = self.examine(path, roots[1:])
        # A damaged one in a later root is left: a rebuilt entry in the first root hides it.
        return found if found and not found.damage else None

    def _publish(self, entry: Entry, replace: bool) -> None:
        """Raises EEXIST or ENOTEMPTY if another writer was first, and its entry cannot be seen yet."""
        self.make_tilelangs_folders(entry.path)
        old = self._find(entry.path, [self.root])
        if old and (self.read(entry.path) == entry if replace else old.context == inspection.context(entry)):
            return  # a rerun must not pull a good entry from under a reader
        folder = self.root / entry.path
        with self.staging() as staged:
            self._fill(staged, entry)
            self.make_folder(folder.parent)
            if old:
                self._remove_stale(entry.path)
            try:
                if entries.is_lone_file(entry.path):
                    os.link(staged / entries.binary_name(entry), folder)
                    for sidecar in staged.glob(f"*{entries.SIDECAR}"):
                        sidecar.replace(f"{folder}{entries.SIDECAR}")
                else:
                    staged.rename(folder)
            except OSError as error:
                if error.errno not in (errno.EEXIST, errno.ENOTEMPTY) or not self._find(
                    entry.path, [self.root]
                ):
                    raise
            _sync_folder(folder.parent)

    def _remove_stale(self, path: str) -> None:
        """A tuning result holds a copy of its winner's binary, so it goes too."""
        if not entries.is_binary(path):
            source = inspection.device_source(entries.read(self.root, path))
            for copy in (self.root / path).parents[1].glob(f"{entries.TUNED}/*/device_kernel.*"):
                if not entries.is_tuned(path) and copy.read_bytes() == source:
                    self.move_aside(copy.parent)
        with self.staging() as removed:
            (self.root / path).rename(removed / "stale")

    def _fill(self, staged: Path, entry: Entry) -> None:
        shared = self.is_shared()
        with contextlib.ExitStack() as held:
            written = []
            for name, data in entry.files.items():
                mode = 0o777 if name.endswith(".so") else 0o666
                file = held.enter_context(open(os.open(staged / name, os.O_WRONLY | os.O_CREAT, mode), "wb"))
                file.write(data)
                file.flush()
                if shared:
                    os.fchmod(file.fileno(), mode & 0o755)
                # This starts the writing, so that one commit of the journal serves all the files.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                written.append(file)
            if shared:
                staged.chmod(0o2755)
            for file in written:  # otherwise a crash could keep the rename and lose the data
                os.fsync(file.fileno())
        _sync_folder(staged)

    def move_aside(self, folder: Path) -> None:
        aside = self.root / OWN_FOLDER / "damaged"

        def move() -> None:
            self.make_folder(aside)
            Path(f"{folder}{entries.SIDECAR}").unlink(missing_ok=True)
            with contextlib.suppress(FileNotFoundError):  # another caller moved it
                folder.rename(aside / f"{folder.name}.{uuid.uuid4().hex[:8]}")

        try:
            self.retrying(move)
        except OSError as error:
            raise CacheError(f"The damaged cache entry {folder} cannot be moved: {error.strerror}.") from None


def _holds_kernels(root: Path) -> bool:
    with contextlib.suppress(OSError):  # a folder may go while it is searched
        return any(root.glob("*/*/kernels/*"))
    return False


def _look(root: Path, path: str) -> Found | None:
    folder = root / path
    try:
        mode = folder.lstat().st_mode
        if stat.S_ISLNK(mode) and folder.exists():
            mode = folder.stat().st_mode
        if not (stat.S_ISREG(mode) if entries.is_lone_file(path) else stat.S_ISDIR(mode)):
            return Found(root, folder, "it is the wrong kind of file")
        entry = entries.read(root, path)
        return Found(root, folder, entries.damage(entry), inspection.context(entry))
    except (FileNotFoundError, NotADirectoryError):
        return None


def _is_settled(found: Found | None) -> bool:
    """A file that a new entry lacks may only be late."""
    return not (found and "missing" in (found.damage or "") and _age(found.path) < YOUNG_SECONDS)


def _age(path: Path) -> float:
    return time.time() - path.stat().st_mtime


@functools.cache
def _process_space() -> str:
    """Equal where process ids mean the same: on one boot of one machine, in one container."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip().replace("-", "")
    return f"{boot}.{os.stat('/proc/self/ns/pid').st_ino}"


def _writer_is_dead(staged: Path) -> bool:
    writer = re.match(rf"{re.escape(_process_space())}-(\d+)-", staged.name)
    return bool(writer and not psutil.pid_exists(int(writer[1])))


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    with contextlib.suppress(OSError):  # some file systems cannot
        os.fsync(descriptor)
    os.close(descriptor)
