"""Finding and checking `[tool.tlpool]` in a project's pyproject.toml."""

import contextlib
import functools
import os
import re
import stat
from pathlib import Path
from typing import Any

import msgspec

from tlpool.adapter import context
from tlpool.cache.remote import settings
from tlpool.core import toml_files
from tlpool.core.user_files import stamp
from tlpool.errors import SetupError, nearest
from tlpool.process import limits, tree

# It may follow a byte order mark.
_HEADING = re.compile(rb"""(?m)^[ \t\["'\xbb\xbf\xef\xfe\xff]*tool["' \t]*\.["' \t]*tlpool(?![\w-])""")
_EXPECTED = {
    "gpus": 'a GPU type or a list of them, as in ["H100", "A100"]',
    "cache_dir": 'one folder, as in ".cache/tilelang"',
    "remote": 'a URL or a folder, as in "s3://bucket/kernels"',
    "remote_read_only": "true or false, with no quotes",
    "address": 'a cluster\'s address, as in "auto" or "10.0.0.1:6379"',
    "timeout": "a number of seconds, as in 600",
}


class _ProjectTable(msgspec.Struct):
    gpus: str | list[str] | None = None
    cache_dir: str | None = None
    remote: str | None = None
    remote_read_only: bool | None = None
    address: str | None = None
    timeout: float | None = None


def value_of(name: str) -> tuple[Any, Path]:
    """A key's value or None, and the nearest file that has our table, as ruff and uv look for theirs.

    A job's own code reads none: its folder may be a node's.
    """
    here = Path(context.working_folder())
    for folder in () if tree.is_in_a_worker() else (here, *here.parents):
        file = folder / "pyproject.toml"
        if _is_usable(file) and (table := _read(file, stamp(str(file)))):
            return getattr(table, name), file
    return None, here


def _is_usable(file: Path) -> bool:
    """Anyone can put a file into /tmp, and whoever chooses a cache chooses the code that is run."""
    with contextlib.suppress(OSError):
        is_foreign = file.lstat().st_uid not in (0, os.geteuid(), file.parent.stat().st_uid)
        return file.is_file() and not (is_foreign and file.parent.stat().st_mode & stat.S_IWOTH)
    return False


@functools.lru_cache(16)
def _read(file: Path, _stamp: object) -> _ProjectTable | None:
    try:
        with file.open("rb") as stream:
            text = stream.read(toml_files.MAX_BYTES).replace(b"\0", b"").lower()  # UTF-16 has zeros
    except OSError:
        return None
    try:
        tools = toml_files.read_toml(file).get("tool") if b"tlpool" in text else None
    except SetupError:
        if _HEADING.search(text):
            raise
        return None  # the file is for other tools to complain of
    ours = (
        [table for name, table in tools.items() if name.lower() == "tlpool"]
        if isinstance(tools, dict)
        else []
    )
    try:
        return _checked(ours, file.parent) if ours else None
    except SetupError as error:
        raise SetupError(f"{file}, [tool.tlpool]: {error}") from None


def _checked(tables: list[Any], folder: Path) -> _ProjectTable:
    if len(tables) > 1 or not isinstance(given := tables[0], dict):
        raise SetupError("it must be one table.")
    keys, plain = _ProjectTable.__struct_fields__, {}
    for key, value in given.items():
        if (name := key.lower().replace("-", "_")) not in keys:
            raise SetupError(f"unknown key {key!r}.{nearest(name, keys)} The keys are {', '.join(keys)}.")
        if name in plain:
            raise SetupError(f"{name} is given twice, in different spellings.")
        try:
            plain[name] = getattr(msgspec.convert({name: value}, _ProjectTable), name)
        except msgspec.ValidationError:
            raise SetupError(f"{key} must be {_EXPECTED[name]}.") from None
    table = _ProjectTable(**plain)
    if any("\0" in text for text in plain.values() if isinstance(text, str)):
        raise SetupError("a value holds a zero byte.")
    if isinstance(table.gpus, str):
        table.gpus = [table.gpus]
    if table.cache_dir is not None:
        whole = os.path.abspath(folder / os.path.expanduser(table.cache_dir))
        if not table.cache_dir.strip() or os.pathsep in whole:
            raise SetupError(
                f"cache_dir must be {_EXPECTED['cache_dir']}, with no {os.pathsep!r} in its path."
            )
        table.cache_dir = whole
    if table.remote and table.remote.strip():
        table.remote = settings.checked_url(table.remote.strip(), folder)
    if table.timeout is not None:
        limits.checked_timeout(table.timeout)
    return table
