"""`tlpool cache`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from tlpool.cli import cache_remote, options, units
from tlpool.cli.cache_output import exit_with, first, scan, table, tally, total
from tlpool.cli.display import say
from tlpool.errors import SetupError, log

app = typer.Typer(
    help="List, verify, prune and move a cache, whoever wrote it.",
    epilog="Example: tlpool cache pack kernels.tlpack sweep.toml",
    no_args_is_help=True,
    rich_markup_mode=None,
    callback=options.of_a_group,
)


@app.command(epilog="Example: tlpool cache ls --cache-dir /shared/cache")
def ls(
    totals: Annotated[bool, typer.Option("--totals", help="Print the totals only.")] = False,
    cache_dir: options.CacheDir = None,
    remote: cache_remote.InPlaceOfCache = None,
    _verbose: options.Verbose = False,
) -> None:
    """List the kernels and tuning results, oldest first."""
    if remote is not None:
        return cache_remote.ls(remote, cache_dir, totals)
    cache, items, _ = scan(cache_dir)
    if not totals:
        table(cache, items)
    for root in dict.fromkeys(cache.roots):
        own = [item for item in items if item.root == root]
        say(f"{root}: {total(own) if own else 'empty' if root.is_dir() else 'not there'}")


@app.command(epilog="Example: tlpool cache verify --repair")
def verify(
    repair: Annotated[
        bool, typer.Option("--repair", help="Move what is damaged aside, so that it is built again.")
    ] = False,
    cache_dir: options.CacheDir = None,
    remote: cache_remote.InPlaceOfCache = None,
    _verbose: options.Verbose = False,
) -> None:
    """Check every entry. Exits with 1 if damage remains."""
    if remote is not None:
        return cache_remote.verify(remote, cache_dir, repair)
    from tlpool.cache import entries
    from tlpool.cache.admin import inventory, verification

    cache, items, complete = scan(cache_dir)
    items = [item for item in items if item.kind not in inventory.LEFTOVERS]
    unknown = Counter(i.tilelang for i in items if i.tilelang and not entries.has_known_layout(i.path))
    items = [item for item in items if item.tilelang not in unknown]
    repaired = remaining = 0
    for damage in verification.verify(cache, items, repair):
        say(damage.message)
        repaired, remaining = repaired + damage.repaired, remaining + (not damage.repaired)
    outcome = [f"{repaired:,} moved aside"] * bool(repaired) + [f"{remaining:,} not usable"] * bool(remaining)
    verdict = ", ".join(outcome) or ("all whole" if items else "no entry was found")
    say(f"Checked {tally(Counter(item.kind for item in items))}: {verdict}.")
    for version, count in unknown.items():
        say(f"Not checked: {count:,} of TileLang {version}, which tlpool does not support.")
    if remaining and not repair:
        say("`tlpool cache verify --repair` moves damaged entries aside, so that they are built again.")
    raise typer.Exit(int(remaining > 0 or not complete))


@app.command(epilog="Example: tlpool cache prune --older-than 30d --max-size 10GB --dry-run")
def prune(
    sources: Annotated[
        list[Path] | None,
        typer.Argument(metavar="SOURCE", help="Sweep files and recordings, for --not-in."),
    ] = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="AGE", help="Remove what was written longer ago, as in 12h or 30d.")
    ] = None,
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Shrink to this, as in 10GB, oldest first.")
    ] = None,
    not_in: Annotated[
        bool,
        typer.Option(
            "--not-in", help="Remove what the sources do not use. With an age or a size, only so much of it."
        ),
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List what would go, and keep it.")] = False,
    gpu: options.Gpus = None,
    cache_dir: options.CacheDir = None,
    address: options.Address = None,
    workers: options.Workers = None,
    timeout: options.Timeout = None,
    remote: cache_remote.InPlaceOfCache = None,
    _verbose: options.Verbose = False,
) -> None:
    """Remove entries by age, size or use.

    Leftovers always go: entries that were moved aside, saved failures, and what killed writers left.
    """
    from tlpool.cache.admin import pruning
    from tlpool.cache.store import CacheError
    from tlpool.commands import cache_admin, check

    if not_in != bool(sources):
        raise SetupError("Name the sources to keep after --not-in: tlpool cache prune --not-in sweep.toml")
    named = check.Sources(sources or (), gpu or (), address, workers, timeout)
    max_age = None if older_than is None else units.parse_age("--older-than", older_than)
    limit = None if max_size is None else units.parse_size("--max-size", max_size)
    if remote is not None:
        return cache_remote.prune(remote, cache_dir, pruning.Rules(max_age, limit), named, dry_run)
    cache, items, complete = scan(cache_dir)
    keep = None
    if sources:
        wanted = cache_admin.to_keep(cache, items, named)
        if wanted.failed:
            say(*first(wanted.failed), "Nothing was removed, since it is not known what these jobs use.")
            raise typer.Exit(1)
        keep = wanted.keys

    groups = pruning.choose(cache, items, pruning.Rules(max_age, limit, keep))
    gone, failures = [], []
    for group in groups:
        try:
            if not dry_run:
                pruning.remove(group)
            gone += group
        except CacheError as error:
            failures.append(str(error))
    if dry_run:
        table(cache, gone)
    left = {item for item in items if item.root == cache.root}.difference(gone)
    say(*first(failures), f"{'Would remove' if dry_run else 'Removed'} {total(gone)}.")
    say(f"{cache.root} {'would keep' if dry_run else 'keeps'} {total(left)}.")
    if limit is not None and sum(item.size for item in left) > limit and not failures:
        say(f"That is over {units.size(limit)}: the rest is in the sources, or may be in use by a build.")
    if (max_age, limit, keep) == (None,) * 3:
        say("To remove kernels, give --older-than, --max-size or --not-in.")
    raise typer.Exit(int(bool(failures) or not complete))


@app.command(epilog="Example: tlpool cache pack kernels.tlpack sweep.toml -g H100")
def pack(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The bundle to write.")],
    sources: Annotated[
        list[Path] | None,
        typer.Argument(metavar="SOURCE", help="Sweep files and recordings. Default: the whole cache."),
    ] = None,
    gpu: options.Gpus = None,
    cache_dir: options.CacheDir = None,
    address: options.Address = None,
    workers: options.Workers = None,
    timeout: options.Timeout = None,
    _verbose: options.Verbose = False,
) -> None:
    """Write kernels and tuning results to one file.

    Compiles nothing. Exits with 1 if something had to be left out.
    """
    from tlpool.cache.admin import bundle, packing
    from tlpool.commands import cache_admin, check

    named = check.Sources(sources or (), gpu or (), address, workers, timeout)
    bundle.check_destination(file)
    cache, items, complete = scan(cache_dir)
    items, asked = cache_admin.belonging(cache, items, named)
    moved = packing.pack(cache, items, file)
    say(f"Packed {tally(moved.counts)} into {file} ({units.size(file.stat().st_size)}).")
    say(*(f"{cache_admin.describe(needs)}." for needs in moved.needs))
    exit_with(asked.failed + asked.missing + moved.left_out, complete)


@app.command(epilog="Example: tlpool cache unpack kernels.tlpack --cache-dir /opt/cache")
def unpack(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A bundle from `tlpool cache pack`.")],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check it, say what it holds and needs, and write nothing.")
    ] = False,
    cache_dir: options.CacheDir = None,
    _verbose: options.Verbose = False,
) -> None:
    """Check a bundle, and add what the cache lacks.

    A bundle holds code that TileLang will run: unpack only one that you trust.
    """
    from tlpool.adapter import context, toolchain
    from tlpool.cache.admin import packing
    from tlpool.cache.admin.inventory import ItemKind
    from tlpool.commands import cache_admin
    from tlpool.sources import project

    cache = project.cache(cache_dir)
    project.warn_if_unknown_to_tilelang(cache_dir)
    moved = packing.unpack(cache, file, context.counterpart, dry_run)
    say(f"{'Would add' if dry_run else 'Added'} {tally(moved.counts)} to {cache.root}.")
    if moved.present:
        say(f"It already had {tally(moved.present)}.")
    for reason, count in moved.differences.items():
        log.warning(
            f"{ItemKind.KERNEL.count(count)} may differ from what this machine would compile. {reason}."
        )
    here = toolchain.describe()
    for needs in moved.needs:
        if lacking := " and ".join(cache_admin.lacks(here, needs)):
            log.warning(f"{cache_admin.describe(needs)}. This machine has {lacking}, and cannot use them.")
        else:
            say(f"{cache_admin.describe(needs)}.")
    exit_with(moved.left_out)


app.command(epilog="Example: tlpool cache push --remote s3://bucket/kernels")(cache_remote.push)
app.command(epilog="Example: tlpool cache pull app.tlrec --remote s3://bucket/kernels")(cache_remote.pull)
