"""python -m bench.fuzz: run each parser's inputs, and print what became of them."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from bench.fuzz import runner
from bench.fuzz.bundles import Bundles
from bench.fuzz.messages import Replies, Requests
from bench.fuzz.objects import Objects
from bench.fuzz.ptx import Batches
from bench.fuzz.recordings import Recordings

PARSERS = {
    "recording": Recordings,
    "bundle": Bundles,
    "object": Objects,
    "ptx": Batches,
    "request": Requests,
    "reply": Replies,
}


def show(name: str, tally: runner.Tally) -> None:
    print(
        f"\n{name}: {tally.outcomes.total():,} inputs, {tally.seconds:.0f} CPU s, "
        f"slowest {tally.slowest:.2f} s, peak memory {tally.memory >> 20} MiB"
    )
    for outcome, count in tally.outcomes.most_common():
        print(f"{count:>9,}  {outcome}")
    for file, (reached, missed) in tally.lines.items():
        rest = f"; not {', '.join(map(str, missed))}" * bool(missed)
        print(f"  {file}: {reached} of {reached + len(missed)} lines{rest}")
    for file, text in tally.violations.items():
        print(f"\nVIOLATION, which `--replay {file}` repeats:\n{text}")


def main(
    parsers: Annotated[list[str] | None, Argument(help=f"Of {', '.join(PARSERS)}. Default: all.")] = None,
    seed: int = 1,
    inputs: Annotated[int, Option(min=1, help="How many for each parser.")] = 100_000,
    save: Annotated[Path, Option(help="The folder for inputs that break a rule.")] = Path("build/fuzz"),
    replay: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="Feed only this saved input.")
    ] = None,
) -> None:
    """Feed mutated inputs to tlpool's parsers. Exits with 1 if one of them breaks a rule."""
    names = parsers or ([replay.name.partition("-")[0]] if replay else list(PARSERS))
    if unknown := [name for name in names if name not in PARSERS]:
        raise typer.BadParameter(f"{unknown[0]!r} is no parser. They are: {', '.join(PARSERS)}.")
    print(f"seed {seed}; an input may take {runner.CPU_SECONDS} CPU s and {runner.MEMORY_BYTES >> 20} MiB")
    violations = 0
    for name in names:
        tally = runner.run(PARSERS[name], runner.Plan(name, seed, inputs, save.absolute(), replay))
        show(name, tally)
        violations += tally.outcomes[runner.VIOLATION]
    print(f"\n{violations:,} violations")
    raise typer.Exit(int(violations > 0))


if __name__ == "__main__":
    typer.run(main)
