"""One case's way from its configs to its winner. Only a task's work runs off the sweep's thread."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tlpool.cache.store import Cache
from tlpool.gpus import Profile
from tlpool.jobs import Job
from tlpool.measuring import Answer, Candidate, Export, Exported, Fault, Open, Opened, Ran, Run
from tlpool.results import Artifact, Result, Span, Status, Trial, TrialStatus, Tuned
from tlpool.tune import pruning, winner
from tlpool.tune.crew import Crew
from tlpool.tune.saved import SavedTrials
from tlpool.tune.search import Search
from tlpool.tune.standings import Standings
from tlpool.tune.station import Setback, Station, as_ran
from tlpool.wording import tally

LAUNCHES = 20
SETBACKS = 2  # alike, after which the inputs or the reference are at fault, and nothing like it is tried


@dataclass(frozen=True)
class Shared:
    """What the cases of a sweep have in common."""

    cache: Cache
    profile: Profile
    crew: Crew
    fresh: bool
    deadline: float
    build: Callable[[Iterable[Job], Callable[[int, Result], None]], None]
    artifacts: dict[str, Artifact]
    on_trial: Callable[[Job, Trial], None]


class Case:
    def __init__(self, rank: int, search: Search, opening: Open, shared: Shared) -> None:
        self._rank, self._job, self._opening, self._shared = rank, search.job, opening, shared
        self._configs = search.configs
        self.standings = Standings(search.configs or ())
        self.done = False
        self._opened: Opened | None = None
        self._saved: SavedTrials
        self._early: list[tuple[int, Artifact]] = []  # built before a GPU was ready
        self._setbacks: dict[object, list[Ran]] = {}
        self._closing = False
        self._error: str | None = None
        self._notes: list[str] = []
        self._seconds: Counter[str] = Counter()
        self._spans: list[Span] = []

    def start(self) -> None:
        self._shared.crew.give(-1, lambda station: station.ask(self._opening), self._open, _lost)
        if self._configs:
            self._shared.build((Candidate.of(self._job, config) for config in self._configs), self._built)

    def result(self, stopped: Status, reason: str) -> Tuned:
        """`stopped` and `reason` apply if the case is not done."""
        trials = tuple(self.standings.trials())
        best = trials[0] if trials and trials[0].status is TrialStatus.OK and not self._error else None
        artifact = self._shared.artifacts[best.key] if best and best.key else None
        card, notes = self._shared.crew.card, list(self._notes)
        error = self._error or (_no_winner(trials) if self.done else f"{reason} No config had passed yet.")
        if best and not self.done:
            notes.append(f"{reason} Configs not tried: {self.standings.untried:,}. Run it again to go on.")
            if self._opened and self._opened.configs is not None:
                notes.append("TileLang's tuning result is not written for a partial sweep.")
        checked = bool(self._opened and self._opened.checked)
        if best and not checked:
            notes.append("No output was checked, since there is no reference. A wrong config can win.")
        return Tuned(
            job=self._job,
            gpu=self._shared.profile.name,
            status=artifact.status if artifact else Status.FAILED if self.done else stopped,
            artifacts=(artifact,) if artifact else (),
            error=None if best else error,
            node=card.node if card else None,
            seconds=dict(self._seconds),
            _spans=tuple(self._spans),
            config=best.config if best else None,
            latency_ms=best.latency_ms if best else None,
            trials=trials,
            partial=not self.done,
            untried=self.standings.untried,
            checked=checked,
            card=card.model if card else None,
            notes=tuple(notes),
        )

    def _open(self, answer: Answer | Setback) -> None:
        if isinstance(answer, Setback):
            self._error, self.done = answer.fault.error, True
            return
        assert isinstance(answer, Opened) and self._shared.crew.card is not None
        self._opened, shared = answer, self._shared
        self._saved = SavedTrials(shared.cache, self._shared.crew.card, answer.fingerprint, shared.deadline)
        if self._configs is None and answer.configs is None:
            self._notes.append("There was nothing to search: no configs were given, and the call tunes none.")
            self.standings = Standings([{}])
            shared.build([self._job], self._built)
        elif self._configs is None and answer.configs is not None:
            self.standings = Standings([config.plain for config in answer.configs])
            shared.build((Candidate.of(self._job, {}, own.pickled) for own in answer.configs), self._built)
        for index, artifact in self._early:
            self._admit(index, artifact)
        self._advance()

    def _built(self, index: int, result: Result) -> None:
        self._seconds.update(result.seconds)
        self._spans += result._spans
        kernels = [each for each in result.artifacts if each.config is not None] or result.artifacts
        if not result.ok:
            self._rule_out(index, TrialStatus(result.status), result.error)
        elif len(kernels) != 1:
            error = f"The job asks for {len(kernels)} kernels, and only a job with one can be tuned."
            self._rule_out(index, TrialStatus.FAILED, error)
        elif self._opened:
            self._admit(index, kernels[0])
        else:
            self._early.append((index, kernels[0]))
        self._advance()

    def _rule_out(self, index: int, status: TrialStatus, error: str | None, key: str | None = None) -> None:
        self._shared.on_trial(self._job, self.standings.rule_out(index, status, error, key))

    def _admit(self, index: int, artifact: Artifact) -> None:
        shared, key = self._shared, artifact.key
        assert key is not None and shared.crew.card is not None
        limits = {**shared.profile.properties, **shared.profile.attributes, **shared.crew.card.limits}
        if reason := pruning.reason(artifact, limits):
            self._rule_out(index, TrialStatus.PRUNED, reason, key)
            return
        if key not in shared.artifacts or artifact.status is Status.BUILT:
            shared.artifacts[key] = artifact
        if not self.standings.enter(index, key):
            for trial in self.standings.trials_of(key):
                if trial.config is self.standings.configs[index]:
                    shared.on_trial(self._job, trial)
        elif not shared.fresh and (saved := self._saved.read([key])):
            self._record(key, saved[key], resumed=True)
        else:
            work = partial(self._measure, key, artifact.params)
            shared.crew.give(self._rank, work, partial(self._measured, key), _lost_trial)

    def _measure(self, key: str, params: object, station: Station) -> Ran:
        """On a GPU's thread."""
        setbacks = self._setbacks.setdefault(params, [])
        if len(setbacks) >= SETBACKS and len(set(setbacks[-SETBACKS:])) == 1:
            return setbacks[-1]
        answer = station.ask(self._opening, key, Run(key, True, LAUNCHES, self.standings.bar()))
        if isinstance(answer, Setback):
            setbacks.append(as_ran(answer))
        else:
            self._saved.write({key: as_ran(answer)})
        return as_ran(answer)

    def _measured(self, key: str, ran: Ran) -> None:
        self._record(key, ran)
        self._advance()

    def _record(self, key: str, ran: Ran, resumed: bool = False) -> None:
        self.standings.record(key, ran, resumed)
        for trial in self.standings.trials_of(key):
            self._shared.on_trial(self._job, trial)

    def _advance(self) -> None:
        if self._opened and not self.standings.untried and not self._closing:
            self._closing = True
            self._hold_final()

    def _hold_final(self) -> None:
        keys = self.standings.finalists()
        if not keys:
            self.done = True
        elif not self._shared.fresh and (saved := self._saved.read(keys, final=True)):
            self._crown(saved)
        else:
            self._shared.crew.give(
                self._rank,
                lambda station: station.final(self._opening, keys),
                self._final_held,
                lambda reason: (keys[0], _lost(reason)),
            )

    def _final_held(self, outcome: dict[str, Ran] | tuple[str, Answer | Setback]) -> None:
        if isinstance(outcome, dict):
            self._saved.write(outcome, final=True)
            self._crown(outcome)
            return
        key, failure = outcome
        if not isinstance(failure, Setback):
            self._saved.write({key: as_ran(failure)})
        self.standings.record(key, as_ran(failure))
        self._hold_final()

    def _crown(self, results: dict[str, Ran]) -> None:
        self.standings.record_final(results)
        assert self._opened is not None
        if self._opened.configs is None:
            self.done = True
            return
        best = self.standings.trials()[0]
        assert best.key is not None and best.latency_ms is not None
        if (config := _plain(best.config)) is None:
            self._exported(best.key, Exported(None, "TileLang stores a config as JSON, and this one is not"))
            return
        step = Export(best.key, config, best.latency_ms)
        self._shared.crew.give(
            self._rank,
            lambda station: station.ask(self._opening, step.key, step),
            partial(self._exported, step.key),
            _lost,
        )

    def _exported(self, key: str, answer: Answer | Setback) -> None:
        card = self._shared.crew.card
        if isinstance(answer, Exported) and answer.entry and card:
            self._notes.append(winner.publish(self._shared.cache, answer.entry, card.model, key))
        else:
            why = answer.obstacle if isinstance(answer, Exported) else as_ran(answer).error
            self._notes.append(
                f"The unmodified `@autotune` call will tune again: {why}. Pass it the winning config instead."
            )
        self.done = True


def _plain(config: Mapping[str, Any]) -> dict[str, Any] | None:
    try:
        plain: dict[str, Any] = json.loads(json.dumps(config))
    except (TypeError, ValueError):
        return None
    return plain


def _lost(reason: str) -> Setback:
    return Setback(Fault(TrialStatus.CRASHED, reason))


def _lost_trial(reason: str) -> Ran:
    return Ran(TrialStatus.CRASHED, reason)


def _no_winner(trials: Sequence[Trial]) -> str:
    if not trials:
        return "The `@autotune` kernel has no configs."
    counts = tally(Counter(str(trial.status) for trial in trials))
    return f"No config passed: {counts}.\n{trials[0].error}"
