"""A recording: the requests that a program made, in a file that many processes append to.

`recording_frames` has its layout.
"""

import contextlib
import fcntl
import functools
import hashlib
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec
from msgspec.structs import replace

from tlpool.core import decoding, gpus, recorded_gpus
from tlpool.core import recording_frames as frames
from tlpool.core.gpus import Profile
from tlpool.core.recording_frames import START, Record, RecordKind
from tlpool.core.request import Request
from tlpool.core.source_files import SourceFile
from tlpool.errors import SetupError, errors_named

SUFFIX = ".tlrec"

_bare_type = functools.lru_cache(64)(gpus.exact)

_Body = TypeVar("_Body")
_Identity = tuple[str, str, tuple[str, ...]]


class RecordedKernel(msgspec.Struct, frozen=True):
    request: Request
    gpu: Profile
    env: dict[str, str] = {}  # TileLang's settings at the time
    tuner: str | None = None  # the configs of one `@autotune` call share this
    cache_dir: str | None = None  # where the program's own code had moved TileLang's cache
    set_by_program: tuple[str, ...] | None = None  # the settings that it was not started with
    source_files: tuple[SourceFile, ...] = ()
    headers: dict[str, bytes] = {}  # by their paths in the request's context; the file holds them apart

    def identity(self) -> _Identity:
        return self.gpu.name, self.request.key, self.request.callbacks

    def flaw(self) -> str | None:
        """As `Request.flaw`."""
        try:
            _bare_type(self.gpu.arch)
        except SetupError:
            return f"names the unknown architecture {self.gpu.arch[:200]!r}"
        roots = [] if self.cache_dir is None else self.cache_dir.split(os.pathsep)
        if not all(roots):
            return "names a cache with an empty path"
        paths = [*roots, *self.headers, *self.request.context.headers]
        if not (decoding.are_short(paths) and decoding.are_paths([*paths, *self.env, *self.env.values()])):
            return "holds a path or a variable that no program can have"
        return self.request.flaw()


class _Revision(msgspec.Struct, frozen=True):
    identity: _Identity
    source_files: tuple[SourceFile, ...]


@dataclass(frozen=True)
class _Known:
    """What can differ when a kernel is recorded again."""

    headers: dict[str, str]
    source_files: tuple[SourceFile, ...]

    @classmethod
    def of(cls, kernel: RecordedKernel) -> "_Known":
        return cls(kernel.request.context.headers, kernel.source_files)


@dataclass(frozen=True)
class Recorded:
    """A job's kernel that needs no elaborating."""

    source: Path
    kernel: RecordedKernel

    def __str__(self) -> str:
        return f"{self.source.name}:{self.kernel.request}"


def is_recording(path: Path) -> bool:
    with contextlib.suppress(OSError):
        if path.is_file():  # a look into a pipe would use it up
            with path.open("rb") as file:
                if file.read(len(frames.MAGIC)) == frames.MAGIC:
                    return True
    return path.suffix.lower() == SUFFIX


def read(path: Path, wanted: Sequence[Profile] = ()) -> list[RecordedKernel]:
    """Each kernel once. `wanted` picks among the recorded GPU types, and may name no other."""
    kernels, damage = salvage(path, wanted)
    if damage:
        raise SetupError(damage)
    return kernels


def salvage(path: Path, wanted: Sequence[Profile] = ()) -> tuple[list[RecordedKernel], str | None]:
    """As `read`, but a damaged file gives its whole records, and what to tell the user."""
    with errors_named(path), _shared(path) as file:
        count = frames.read_count(path, file)
        data = frames.read_rest(path, file)
    records = list(frames.records(path, data))
    found = RecordingReader(path).take(records)
    if not found:
        state = "is cut short or damaged, and holds no whole kernel" if count or data else "holds no kernels"
        raise SetupError(f"{path}: the recording {state}. Record it again.")
    damage = None
    if len(found) < count or sum(span.stop - span.start for *_, span in records) < len(data):
        share = f": it has {len(found):,} of {count:,}" * (len(found) < count)
        damage = (
            f"{path} is cut short or damaged, so not all of its kernels are known{share}. "
            "Record the program into it again."
        )
    types = recorded_gpus.chosen_types(path, [kernel.gpu for kernel in found], wanted)
    kernels: dict[tuple[str, str], RecordedKernel] = {}
    for kernel in found:
        if gpu := types.get(kernel.gpu.name):
            place = gpu.name, kernel.request.key
            if place not in kernels or kernel.request.callbacks:
                kernels[place] = replace(kernel, gpu=gpu)
    return list(kernels.values()), damage


class RecordingReader:
    """Follows a file that other processes are still appending to. One thread uses it at a time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.known: dict[_Identity, _Known] = {}
        self.contents: dict[str, bytes] = {}  # of the headers, by digest
        self._read_up_to = START
        self._inode = 0

    def unread(self) -> list[RecordedKernel]:
        """The whole kernels that were added since the last call.

        One comes again if it was recorded with other headers, and all do if the file was cut or replaced.
        """
        with errors_named(self._path), contextlib.suppress(FileNotFoundError), _shared(self._path) as file:
            if os.fstat(file.fileno()).st_size:  # a writer makes the file before it can lock it
                frames.read_count(self._path, file)
                return self.catch_up(file)
        return []

    def catch_up(self, file: BinaryIO) -> list[RecordedKernel]:
        """As `unread`, for a caller that holds the lock."""
        status = os.fstat(file.fileno())
        if status.st_size < self._read_up_to or status.st_ino != self._inode:
            self.rewind()
        file.seek(self._read_up_to)
        kernels = self.take(frames.records(self._path, frames.read_rest(self._path, file)))
        self._read_up_to, self._inode = file.tell(), status.st_ino
        return kernels

    def take(self, records: Iterable[Record]) -> list[RecordedKernel]:
        """The kernels among the file's next records, each as it was last recorded."""
        kernels: dict[_Identity, RecordedKernel] = {}
        for kind, body, _ in records:
            if kind is RecordKind.KERNEL:
                kernel = _decode(self._path, body, RecordedKernel)
                if flaw := kernel.flaw():
                    raise SetupError(f"{self._path}: a record {flaw}. Record it again, with --replace.")
                kernels[kernel.identity()], self.known[kernel.identity()] = kernel, _Known.of(kernel)
            elif kind is RecordKind.HEADER:
                content = _decode(self._path, body, bytes)
                self.contents[hashlib.sha256(content).hexdigest()] = content
            elif known := self.known.get((revision := _decode(self._path, body, _Revision)).identity):
                self.known[revision.identity] = _Known(known.headers, revision.source_files)
        return [self._completed(kernel, self.known[identity]) for identity, kernel in kernels.items()]

    def rewind(self) -> None:
        self.known.clear()
        self.contents.clear()
        self._read_up_to = START

    def _completed(self, kernel: RecordedKernel, known: _Known) -> RecordedKernel:
        carried = {path: self.contents[sha] for path, sha in known.headers.items() if sha in self.contents}
        return replace(kernel, source_files=known.source_files, headers=carried)


class RecordingWriter:
    """Appends what the file lacks. Threads and processes may share the file, and a writer."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._reader = RecordingReader(path)
        self._added: dict[_Identity, list[_Known]] = {}

    def prepare(self) -> int:
        """Make the file, or drop what is not whole from it. Returns how many kernels it has lost."""
        with self._locked() as (file, count):
            data = frames.read_rest(self._path, file)
            records = list(frames.records(self._path, data))
            whole = len(RecordingReader(self._path).take(records))
            spans = [record.span for record in records]
            starts, stops = [*(s.start for s in spans), len(data)], [0, *(s.stop for s in spans)]
            if gaps := [(stop, start) for stop, start in zip(stops, starts, strict=True) if stop < start]:
                # A writer that was killed in mid-record had not counted it yet.
                torn = any(frames.begins_a_kernel(data[at:end]) for at, end in gaps)
                count = max(count, whole + torn)
                # In this order, the count tells of whatever a kill between the steps would lose.
                frames.write_count(file, count)
                file.truncate(file.seek(START + gaps[0][0]))
                file.writelines(data[span] for span in spans if span.start > gaps[0][0])
            return max(count - whole, 0)

    def lost(self) -> int:
        """How many of the kernels that the file once had are still to be made up for."""
        with self._locked() as (file, count):
            self._reader.catch_up(file)
            return max(count - len(self._reader.known), 0)

    def add(self, kernel: RecordedKernel) -> None:
        """A kernel that the file has already gets today's headers and source files."""
        with self._locked() as (file, count):
            self._reader.catch_up(file)
            if lacking := list(self._lacking(kernel)):
                file.writelines(frames.framed(kind, msgspec.msgpack.encode(body)) for kind, body in lacking)
                is_new = kernel.identity() not in self._reader.known
                frames.write_count(file, max(count, len(self._reader.known) + is_new))
                self._added.setdefault(kernel.identity(), []).append(_Known.of(kernel))

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            if self._path.stat().st_size == START:
                self._path.unlink()

    def _lacking(self, kernel: RecordedKernel) -> Iterator[tuple[RecordKind, object]]:
        """Headers come first, so that no kernel is whole without them."""
        now, then = _Known.of(kernel), self._reader.known.get(kernel.identity())
        contents = {now.headers[path]: content for path, content in kernel.headers.items()}
        yield from (
            (RecordKind.HEADER, data) for sha, data in contents.items() if sha not in self._reader.contents
        )
        if then and now in self._added.get(kernel.identity(), ()):
            return  # or two files that define one kernel would take turns for ever
        if then is None or then.headers != now.headers:
            yield RecordKind.KERNEL, replace(kernel, headers={})
        elif now.source_files not in ((), then.source_files):
            yield RecordKind.SOURCE_FILES, _Revision(kernel.identity(), now.source_files)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[tuple[BinaryIO, int]]:
        with errors_named(self._path):
            _require_plain_file(self._path)
            with open(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                try:
                    if not os.fstat(file.fileno()).st_size:
                        self._reader.rewind()
                        frames.write_count(file, 0)
                        file.seek(0)
                    yield file, frames.read_count(self._path, file)
                    file.flush()
                finally:
                    fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough if another thread has forked


def require_replaceable(path: Path) -> None:
    """Only a recording may be replaced, however damaged, and only one that may be written."""
    with errors_named(path), contextlib.suppress(FileNotFoundError):
        _require_plain_file(path)
        with path.open("r+b") as file:
            if file.read(len(frames.MAGIC)) not in (b"", frames.MAGIC):
                raise SetupError(f"{path}: the file is not a tlpool recording, so it is not replaced.")


def _require_plain_file(path: Path) -> None:
    if path.exists() and not stat.S_ISREG(path.stat().st_mode):
        raise SetupError(f"{path}: a recording must be a plain file.")


@contextlib.contextmanager
def _shared(path: Path) -> Iterator[BinaryIO]:
    with path.open("rb") as file:
        with contextlib.suppress(OSError):  # a file system with no locks has no writers either
            fcntl.flock(file, fcntl.LOCK_SH)  # or a record that is being written would pass for damage
        try:
            yield file
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough if another thread has forked


def _decode(path: Path, body: memoryview, kind: type[_Body]) -> _Body:
    try:
        return decoding.from_msgpack(body, msgspec.msgpack.Decoder(kind))
    except ValueError as error:
        raise SetupError(f"{path}: a record cannot be understood: {str(error)[:200]}.") from None
