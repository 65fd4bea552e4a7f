"""The caller's own files that a job needs, for nodes that do not have them.

Starting from the job's modules, a file or folder on the caller's own path is taken when text that
was already taken mentions its name. That follows imports and includes without running anything.
"""

import functools
import hashlib
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tlpool.core.messages import Code
from tlpool.errors import SetupError

MAX_BYTES = 64 << 20
MAX_FILES = 50_000
_SOURCES = (".py", ".h", ".hh", ".hpp", ".cuh", ".cu", ".inc", ".inl", ".c", ".cc", ".cpp")
_DATA = (".json", ".toml", ".yaml", ".yml", ".txt", ".csv")  # taken only if named in full
_IMPORT = re.compile(rb"^[ \t]*(?:from[ \t]+(\w+)|import[ \t]+([^\n#;]+))", re.M)
_STRING = re.compile(rb"""(?=["']([^"'\n]*)["'])""")  # overlapping, since f-strings nest quotes
_INCLUDE = re.compile(rb"""include[ \t]*\\?["<]([^">\\\n]*)""")


def is_installed(path: str) -> bool:
    """Whether a path belongs to Python or an installed package, and not to the user."""
    parent = os.path.dirname(path)
    return _holds_libraries(path) or (parent != path and is_installed(parent))


def own_path() -> list[str]:
    return [folder for folder in map(os.path.abspath, sys.path) if not is_installed(folder)]


def library_path() -> list[str]:
    return [folder for folder in map(os.path.abspath, sys.path) if _holds_packages(folder)]


@functools.lru_cache(4096)
def _holds_libraries(folder: str) -> bool:
    return folder == sysconfig.get_path("stdlib") or _holds_packages(folder)


def _holds_packages(folder: str) -> bool:
    if os.path.basename(folder) in ("site-packages", "dist-packages"):
        return True
    return folder in sys.path and any(name.endswith(".dist-info") for name in _listing(folder))


@dataclass(frozen=True)
class Snapshot:
    code: Code
    stamps: dict[str, tuple[int, int]]  # of its files, and of the folders that could gain one
    mentioned: set[str]

    def is_current(self) -> bool:
        return all(stamp(path) == then for path, then in self.stamps.items())


def stamp(path: str) -> tuple[int, int]:
    try:
        status = os.stat(path)
    except OSError:
        return -1, -1
    return status.st_size, status.st_ctime_ns


def snapshot(roots: Sequence[str], names: Iterable[str]) -> Snapshot:
    stamps = {root: stamp(root) for root in roots}
    offered: dict[str, list[str]] = {}
    for root in roots:
        for name in _listing(root):
            stem = name.removesuffix(".py")
            for mention in {name, stem}:
                offered.setdefault(mention, []).append(os.path.join(root, name))
    offered.pop("tlpool", None)  # every node has its own

    files: dict[str, bytes] = {}
    size = 0
    mentioned: set[str] = set()
    pending = list(names)
    while pending:
        name = pending.pop()
        mentioned.add(name)
        for path in offered.pop(name, ()):
            for file in _files(path, stamps):
                if file.endswith(_DATA) and os.path.basename(file) not in mentioned:
                    offered.setdefault(os.path.basename(file), []).append(file)
                elif file not in files:
                    stamps[file] = stamp(file)
                    size += stamps[file][0]
                    if size > MAX_BYTES or len(stamps) > MAX_FILES:
                        raise SetupError(
                            f"The job's own files pass the limit of {MAX_BYTES >> 20} MiB or "
                            f"{MAX_FILES:,} files at {file}. Install that code on the nodes, "
                            "or move the kernels to a smaller folder."
                        )
                    files[file] = _read(file)
                    if file.endswith(_SOURCES):
                        pending += mentions(files[file]) - mentioned
    return Snapshot(as_code(files), stamps, mentioned)


def as_code(files: dict[str, bytes]) -> Code:
    digest = hashlib.sha256()
    for file in sorted(files):
        digest.update(os.fsencode(file) + b"\0" + hashlib.sha256(files[file]).digest())
    return Code(digest.hexdigest(), files)


@functools.lru_cache(8)
def mentions(text: bytes) -> set[str]:
    imported = b" ".join(b"".join(found) for found in _IMPORT.findall(text))
    words = re.findall(rb"\w+", imported)
    for string in (*_STRING.findall(text), *_INCLUDE.findall(text)):
        if b"/" in string or b" " not in string:  # a path or a module's name, not a sentence
            words += re.findall(rb"[^/\s{}:]+", string.replace(b"-I", b" ")) + re.findall(rb"^\w+", string)
    return set(map(os.fsdecode, words))


def _files(path: str, stamps: dict[str, tuple[int, int]]) -> Iterator[str]:
    if os.path.isfile(path) and path.endswith(_SOURCES + _DATA):
        yield path
    for folder, subfolders, names in os.walk(path):
        if "pyvenv.cfg" in names or len(stamps) > MAX_FILES:
            subfolders.clear()
            continue
        stamps[folder] = stamp(folder)
        subfolders[:] = [name for name in subfolders if not name.startswith((".", "__pycache__"))]
        files = (os.path.join(folder, name) for name in names if name.endswith(_SOURCES + _DATA))
        yield from filter(os.path.isfile, files)


def _listing(folder: str) -> list[str]:
    try:
        return [name for name in os.listdir(folder) if not name.startswith(".")]
    except OSError:
        return []


def _read(file: str) -> bytes:
    try:
        with open(file, "rb") as stream:
            return stream.read()
    except OSError as error:
        raise SetupError(f"{file} cannot be read, and the cluster needs it: {error.strerror}.") from None
