"""A campaign's finished rounds, one line of JSON each, and the table of them."""

import contextlib
import json
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from bench.faults.plan import AREAS, Fault


class Journal:
    def __init__(self, folder: Path, settings: dict) -> None:
        """Raises ValueError if the folder is another campaign's."""
        self._file = folder / "journal.jsonl"
        self.rounds: dict[int, dict] = {}
        folder.mkdir(parents=True, exist_ok=True)
        if not (described := folder / "campaign.json").exists():
            described.write_text(json.dumps(settings))
        if json.loads(described.read_text()) != settings:
            raise ValueError(f"{folder} holds another campaign: {described.read_text()}")
        for line in self._file.read_text().splitlines() if self._file.exists() else ():
            with contextlib.suppress(ValueError):  # the campaign was killed as it wrote
                self.rounds[json.loads(line)["number"]] = json.loads(line)

    def add(self, played: dict) -> None:
        is_torn = self._file.exists() and not self._file.read_bytes().endswith(b"\n")
        with self._file.open("a") as file:
            file.write("\n" * is_torn + json.dumps(played) + "\n")
        self.rounds[played["number"]] = played


def missed(rounds: Collection[dict]) -> list[Fault]:
    """The faults that struck nothing. A round that broke a promise is not made up for."""
    return [
        (each["area"], name)
        for each in rounds
        if not each["violations"]
        for name in (Counter(each["faults"]) - Counter(each["landed"])).elements()
    ]


def table(rounds: Collection[dict]) -> Iterator[str]:
    landed = Counter((each["area"], name) for each in rounds for name in each["landed"])
    yield from ("| Area | Fault | Landed |", "|---|---|---:|")
    for area in AREAS:
        names = (kind.name for kind in AREAS[area].kinds)
        yield from (f"| {area} | {name} | {landed[area, name]} |" for name in names if landed[area, name])
    yield from ("", "| Area | Rounds | Faults | Results | Entries | Violations |")
    yield "|---|---:|---:|---:|---:|---:|"
    for area in (*AREAS, "all"):
        if its := [each for each in rounds if area in (each["area"], "all")]:
            yield f"| {area} | {len(its)} | {' | '.join(f'{sum(column):,}' for column in _columns(its))} |"
    yield ""
    if not any(each["violations"] for each in rounds):
        yield "Each of those entries was verified, and loaded by stock TileLang."
    if excused := sum(each["excused"] for each in rounds):
        yield f"{excused:,} jobs met a full cache disk and said so, and a rerun built them."
    if len(versions := {each["code"] for each in rounds}) > 1:
        yield f"The rounds were played on {len(versions)} versions of the code."


def _columns(rounds: Collection[dict]) -> Iterator[tuple[int, ...]]:
    rows = (
        (len(each["landed"]), each["results"], each["entries"], len(each["violations"])) for each in rounds
    )
    return zip(*rows, strict=True)
