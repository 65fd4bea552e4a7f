"""`tlpool cache push` and `pull`, and `ls`, `verify` and `prune` with `--remote`."""

import contextlib
import dataclasses
import platform
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tlpool.cli import display, options, units
from tlpool.cli.cache_output import exit_with, first, scan, tally
from tlpool.cli.display import say
from tlpool.errors import SetupError

if TYPE_CHECKING:
    from tlpool.cache.admin.packing import Transfer
    from tlpool.cache.admin.pruning import Rules
    from tlpool.cache.remote.store import RemoteStore, Stored
    from tlpool.commands.check import Sources

_PATIENCE = 6  # times a job's, since a command has nothing to fall back on

InPlaceOfCache = Annotated[
    str | None, typer.Option(metavar="URL", help="Work on this remote, and not on the cache.")
]
MovedSources = Annotated[
    list[Path] | None,
    typer.Argument(metavar="SOURCE", help="Sweep files and recordings. Default: every entry."),
]


def push(
    sources: MovedSources = None,
    remote: options.RemoteUrl = None,
    gpu: options.Gpus = None,
    cache_dir: options.CacheDir = None,
    address: options.Address = None,
    workers: options.Workers = None,
    timeout: options.Timeout = None,
    _verbose: options.Verbose = False,
) -> None:
    """Upload the kernels and tuning results that the remote lacks.

    Compiles nothing. Exits with 1 if something had to be left out.
    """
    from tlpool.cache.remote import transfer
    from tlpool.commands import cache_admin, check

    named = check.Sources(sources or (), gpu or (), address, workers, timeout)
    with _opened(remote, writes=True) as store:
        cache, items, complete = scan(cache_dir)
        items, asked = cache_admin.belonging(cache, items, named)
        moved = transfer.push(cache, items, store, asked.stale)
    _say_moved(moved, f"Pushed {tally(moved.counts)} to {store.settings}.")
    exit_with(asked.failed + asked.missing + moved.left_out, complete)


def pull(
    sources: MovedSources = None,
    remote: options.RemoteUrl = None,
    gpu: options.Gpus = None,
    cache_dir: options.CacheDir = None,
    address: options.Address = None,
    workers: options.Workers = None,
    timeout: options.Timeout = None,
    _verbose: options.Verbose = False,
) -> None:
    """Download the kernels and tuning results that the cache lacks.

    Compiles nothing. Exits with 1 if a source's kernel is not there, or an object is refused.
    """
    from tlpool.adapter import context, toolchain
    from tlpool.cache.admin import inventory
    from tlpool.cache.remote.transfer import Pull
    from tlpool.commands import cache_admin, check
    from tlpool.core import gpus
    from tlpool.sources import project

    named = check.Sources(sources or (), (gpu or ()) if sources else (), address, workers, timeout)
    cache = project.cache(cache_dir)
    project.warn_if_unknown_to_tilelang(cache_dir)
    with _opened(remote) as store:
        asked = cache_admin.requests(named) if sources else None
        pulling = Pull(cache, store, asked.gpus if asked else [*map(gpus.resolve, gpu or ())])
        inventory.refuse_inner_folder(cache.root)
        cache.open_for_writing()
        if asked:
            pulling.wanted(asked.wanted)
        else:
            release = toolchain.version_of("tilelang")
            folder = release and toolchain.folder_name(release)
            pulling.everything(folder, f"linux-{platform.machine()}", context.counterpart)
    moved = pulling.moved
    _say_moved(moved, f"Added {tally(moved.counts)} to {cache.root}.")
    if moved.unsuitable:
        say("", f"Not for this machine ({len(moved.unsuitable):,}):")
        say(*first([f"{label}: {reason}." for label, reason in moved.unsuitable.items()]))
    exit_with((asked.failed if asked else []) + moved.left_out)


def ls(url: str, cache_dir: str | None, totals: bool) -> None:
    with _opened(url, cache_dir) as store:
        listed = list(store.list())
        if not totals:
            _table(store, listed)
    say(f"{store.settings}: {_total(listed) if listed else 'empty'}")


def verify(url: str, cache_dir: str | None, repair: bool) -> None:
    from tlpool.cache.remote import upkeep
    from tlpool.cache.remote.objects import ObjectDamaged, ObjectRefused

    removed = remaining = 0
    with _opened(url, cache_dir, writes=repair) as store:
        listed = list(store.list())
        for each, found in upkeep.read_all(store, listed):
            if repair and isinstance(found, ObjectDamaged):  # a mistyped key must not empty the remote
                upkeep.remove(store, [each])
                say(f"damaged {each.name}: {found}. Removed.")
                removed += 1
            elif isinstance(found, ObjectRefused):
                say(f"{'damaged' if isinstance(found, ObjectDamaged) else 'refused'} {each.name}: {found}.")
                remaining += 1
    outcome = [f"{removed:,} removed"] * bool(removed) + [f"{remaining:,} not usable"] * bool(remaining)
    verdict = ", ".join(outcome) or ("all whole" if listed else "no object was found")
    say(f"Checked {tally(Counter(each.name.kind for each in listed))}: {verdict}.")
    raise typer.Exit(int(remaining > 0))


def prune(url: str, cache_dir: str | None, rules: "Rules", sources: "Sources", dry_run: bool) -> None:
    from tlpool.cache.remote import upkeep
    from tlpool.commands import cache_admin

    if (rules.max_age, rules.max_size) == (None, None) and not sources.paths:
        raise SetupError("Say what to remove from the remote: give --older-than, --max-size or --not-in.")
    with _opened(url, cache_dir, writes=not dry_run) as store:
        listed = list(store.list())
        if sources.paths:
            kept = cache_admin.to_keep_remotely({each.name.key for each in listed}, sources)
            if kept.failed:
                say(*first(kept.failed), "Nothing was removed, since it is not known what the sources use.")
                raise typer.Exit(1)
            rules = dataclasses.replace(rules, keep=kept.keys)
        chosen = upkeep.choose(store, listed, rules)
        (_table if dry_run else upkeep.remove)(store, chosen)
    say(f"{'Would remove' if dry_run else 'Removed'} {_total(chosen)}.")
    say(f"{store.settings} {'would keep' if dry_run else 'keeps'} {_total([*{*listed} - {*chosen}])}.")


@contextlib.contextmanager
def _opened(url: str | None, cache_dir: str | None = None, writes: bool = False) -> Iterator["RemoteStore"]:
    from msgspec.structs import replace

    from tlpool.cache.remote import settings
    from tlpool.cache.remote.bucket import RemoteError
    from tlpool.cache.remote.store import RemoteStore
    from tlpool.sources import project

    if cache_dir is not None:
        raise SetupError("Give either --remote or --cache-dir: this command works on one of them.")
    if (given := project.remote(url)) is None:
        raise SetupError(f"Name a remote with --remote{f' or {settings.URL}' * (url is None)}.")
    if writes and given.read_only:
        setting = project.remote_read_only()
        why = "a web server is" if given.is_web else f"{setting.origin} makes it"
        advice = f" Set {settings.READ_ONLY}=0 to change it." * (setting.is_from_file and not given.is_web)
        raise SetupError(f"The remote {given} cannot be changed: {why} read-only.{advice}")
    try:
        yield RemoteStore(replace(given, read_only=not writes, seconds=given.seconds * _PATIENCE))
    except RemoteError as error:
        raise SetupError(f"The remote {given} cannot be used: {error}.") from None


def _say_moved(moved: "Transfer", headline: str) -> None:
    say(headline, *[f"It already had {tally(moved.present)}."] * bool(moved.present))


def _table(store: "RemoteStore", listed: Sequence["Stored"]) -> None:
    from tlpool.cache.remote import upkeep

    now = time.time()
    rows = [
        (
            *upkeep.label(found),
            name.path.partition("/")[0],
            units.size(size),
            units.age(now - written),
            name.key[:12],
            name.runtime.partition("-")[0].removeprefix("glibc"),
        )
        for (name, size, written), found in upkeep.read_all(store, sorted(listed, key=lambda o: o.written))
    ]
    if rows:
        display.table([("kernel", "GPU", "TileLang", "size", "age", "key", "glibc"), *rows])
        print()


def _total(listed: Sequence["Stored"]) -> str:
    size = f" ({units.size(sum(each.size for each in listed))})" if listed else ""
    return tally(Counter(each.name.kind for each in listed)) + size
