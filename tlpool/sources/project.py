"""A project's settings. A flag or argument beats a variable, which beats `[tool.tlpool]` in pyproject.toml.

Only what a user calls comes here. The server, workers and nodes are told what was chosen.
"""

import contextlib
import functools
import logging
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from tlpool.adapter import environment
from tlpool.cache.remote import settings
from tlpool.cache.store import DEFAULT_ROOT, Cache, roots_from
from tlpool.core import debug_log
from tlpool.core import gpus as profiles
from tlpool.errors import SetupError, log
from tlpool.sources import project_file

GIVEN, DEFAULT = "a flag or argument", "the default"
ADDRESS = "RAY_ADDRESS"
_TARGET = "TILELANG_DEFAULT_TARGET"

_Chosen = TypeVar("_Chosen")

handed_over: dict[str, str] = {}  # the variables that this process has set from the file


class Setting(NamedTuple, Generic[_Chosen]):
    value: _Chosen
    origin: str | Path  # a path is the project's file

    @property
    def is_from_file(self) -> bool:
        return isinstance(self.origin, Path)


def gpus() -> Setting[list[profiles.Profile]]:
    """The types to build for when no flag, argument or sweep names any. None of them need be here."""
    target = environment.setting(_TARGET) or ""
    named, (names, file) = profiles.named_in(target), project_file.value_of("gpus")
    try:
        listed = profiles.distinct([profiles.resolve(name, file.parent) for name in names or ()])
    except SetupError as error:
        raise SetupError(f"{file}, [tool.tlpool]: {error}") from None
    if named:  # the project's models of that architecture answer more than the bare architecture does
        own = profiles.default(target)
        found = Setting([each for each in listed if each.arch == own.arch] or [own], _TARGET)
    else:
        found = Setting(listed, file) if listed else Setting([profiles.default(target)], "this machine")
    return _logged("gpus", found)


def cache_dir(given: str | os.PathLike[str] | None = None) -> Setting[str]:
    variable = Setting(environment.setting(environment.CACHE_DIR), environment.CACHE_DIR)
    return _first("cache_dir", None if given is None else os.fspath(given), variable, DEFAULT_ROOT)


def cache(given: str | os.PathLike[str] | None = None) -> Cache:
    return Cache(roots_from(cache_dir(given).value))


def cache_in_file() -> str | None:
    return project_file.value_of("cache_dir")[0]  # type: ignore[no-any-return]


def remote_url(given: str | os.PathLike[str] | None = None) -> Setting[str]:
    """An empty one means no remote."""
    variable = Setting(os.environ.get(settings.URL), settings.URL)
    return _first("remote", None if given is None else os.fspath(given), variable, "")


def remote_read_only(given: bool = False) -> Setting[bool]:
    return _first(
        "remote_read_only", given or None, Setting(settings.read_only_variable(), settings.READ_ONLY), False
    )


def remote(
    url: str | os.PathLike[str] | None = None, read_only: bool = False
) -> settings.RemoteSettings | None:
    chosen = remote_url(url).value
    return settings.current(chosen, remote_read_only(read_only).value) if chosen.strip() else None


def address(given: str | None = None) -> Setting[str]:
    """An empty one passes over the file, and so does a process that has joined a cluster by itself."""
    if not given and (variable := os.environ.get(ADDRESS)):
        return _logged("address", Setting(variable, ADDRESS))
    if given is None and has_joined_ray():
        return _logged("address", Setting("auto", "ray.init"))
    return _first("address", given, Setting(os.environ.get(ADDRESS), ADDRESS), "")


def address_for_programs(given: str | None) -> str | None:
    """For `run`. The variable alone may be meant for the program, so it only replaces the file's address."""
    if given is None and project_file.value_of("address")[0]:
        return address().value or None
    return given or None


@contextlib.contextmanager
def naming_the_file(cluster: Setting[str]) -> Iterator[str | None]:
    """Gives the address to join, unless Ray finds it by itself. An error says if it is the file's."""
    try:
        yield cluster.value if cluster.origin == GIVEN or cluster.is_from_file else None
    except SetupError as error:
        if not cluster.is_from_file:
            raise
        raise SetupError(
            f"{error} That address is from {cluster.origin}: give --address '' to build on this machine."
        ) from None


def timeout(given: float | None = None, default: float | None = None) -> Setting[Any]:
    return _first("timeout", given, Setting(None, ""), default)


def has_joined_ray() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def hand_over_cache() -> None:
    """Before a program runs. TileLang learns of the file's cache only through its variable."""
    if (chosen := cache_dir()).is_from_file:
        os.environ[environment.CACHE_DIR] = handed_over[environment.CACHE_DIR] = chosen.value


def hand_over_remote(url: str | None = None, read_only: bool = False) -> None:
    """Likewise for tlpool's part in the program's processes, wherever they work."""
    found = remote(url, read_only)
    in_file = project_file.value_of("remote_read_only")[0]  # it holds for a remote that the program names too
    if read_only or ((found or in_file) and remote_read_only().value):
        os.environ[settings.READ_ONLY] = "1"
    if found or url is not None:
        os.environ[settings.URL] = found.url if found else ""


def warn_if_unknown_to_tilelang(given: str | os.PathLike[str] | None = None) -> None:
    """For whatever calls a kernel built or found, while a plain program would look in another cache."""
    chosen = cache_dir(given)
    if chosen.is_from_file and roots_from(chosen.value) != roots_from(DEFAULT_ROOT):
        _warn_once(
            f"TileLang does not read the cache_dir in {chosen.origin}. Start a program with `tlpool run`, "
            f"or with {environment.CACHE_DIR}={shlex.quote(chosen.value)}, or it compiles its kernels again."
        )


def shown(value: object) -> str:
    """A setting's value, for people. It may hold a password."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list):
        return ", ".join(each.name for each in value)
    return f"{value:g} s" if isinstance(value, float) else str(value or "none")


_warn_once = functools.cache(log.warning)
_log_once: Callable[..., None] = functools.lru_cache(64)(debug_log.info)


def _first(name: str, given: Any, variable: Setting[Any], default: Any) -> Setting[Any]:
    found = (Setting(given, GIVEN), variable, Setting(*project_file.value_of(name)))
    return _logged(name, next((each for each in found if each.value is not None), Setting(default, DEFAULT)))


def _logged(name: str, setting: Setting[_Chosen]) -> Setting[_Chosen]:
    if debug_log.is_on(logging.INFO):
        _log_once("setting %s: %s, from %s", name, shown(setting.value), setting.origin)
    return setting
