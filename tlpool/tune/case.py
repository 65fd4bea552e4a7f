"""One case's way from its configs to its winner. Only a task's work runs off the sweep's thread."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tlpool.cache.inspection import WinnerMark
from tlpool.cache.store import Cache
from tlpool.core import measurement, retry
from tlpool.core.gpus import Profile
from tlpool.core.measurement import (
    Candidate,
    CaseOpened,
    Exported,
    GpuReply,
    Measurement,
    is_transient,
)
from tlpool.core.messages import Entry
from tlpool.jobs import Job
from tlpool.results import Artifact, Result, Span, Status, Trial, TrialStatus, Tuned, config_text, headline
from tlpool.tune import pruning, winner
from tlpool.tune.gpu_pool import GpuPool
from tlpool.tune.gpu_runner import GpuRunner, SetupFailure, as_measurement
from tlpool.tune.ranking import Ranking
from tlpool.tune.saved_trials import SavedTrials
from tlpool.tune.spec import TuneSpec
from tlpool.wording import counted, tally

LAUNCHES = 20
_NAMED = 5  # configs in a note


@dataclass(frozen=True)
class Shared:
    """What the cases of a sweep have in common."""

    cache: Cache
    profile: Profile
    gpu_pool: GpuPool
    fresh: bool
    deadline: float
    build: Callable[[Iterable[Job], Callable[[int, Result], None]], None]
    artifacts: dict[str, Artifact]
    on_trial: Callable[[Job, Trial], None]
    winners: dict[str, WinnerMark] = field(default_factory=dict)


class Case:
    def __init__(self, rank: int, tune_spec: TuneSpec, opening: measurement.OpenCase, shared: Shared) -> None:
        self._rank, self._job, self._opening, self._shared = rank, tune_spec.job, opening, shared
        self._configs = tune_spec.configs
        self.ranking = Ranking(tune_spec.configs or ())
        self.done = False
        self._opened: CaseOpened | None = None
        self._saved: SavedTrials
        self._contexts: dict[str, bytes] = {}
        self._early: list[tuple[int, Artifact]] = []  # built before a GPU was ready
        self._setup_failures: dict[object, list[Measurement]] = {}
        self._skipped: set[str] = set()
        self._unmeasured: set[str] = set()  # kernels whose failure is not known to be their own
        self._unbuilt: list[Trial] = []  # likewise, configs
        self._again: set[str] | None = None  # what is left of their second round
        self._final_setup_failures: list[Measurement] = []
        self._final_node: str | None = None
        self._captured = tune_spec.captured
        self._closing = False
        self._error: str | None = None
        self._notes: list[str] = []
        self._seconds: Counter[str] = Counter()
        self._spans: list[Span] = []

    def start(self) -> None:
        self._shared.gpu_pool.give(-1, lambda runner: runner.ask(self._opening), self._open, _lost)
        if self._configs:
            self._shared.build((Candidate.of(self._job, config) for config in self._configs), self._built)

    def result(self, stopped: Status, reason: str) -> Tuned:
        """`stopped` and `reason` apply if the case is not done."""
        trials = tuple(self.ranking.trials())
        best = trials[0] if trials and trials[0].status is TrialStatus.OK and not self._error else None
        artifact = self._shared.artifacts[best.key] if best and best.key else None
        card, notes = self._shared.gpu_pool.card, list(self._notes)
        error = self._error or (_no_winner(trials) if self.done else f"{reason} No config had passed yet.")
        if best and not self.done:
            notes.append(f"{reason} Configs not tried: {self.ranking.untried:,}. Run it again to go on.")
        gaps = self._gaps()
        if best:
            notes += gaps
        if best and (gaps or not self.done) and self._opened and self._opened.configs is not None:
            notes.append("TileLang's tuning result is not written for a partial sweep.")
        if best and (slow := [t for t in trials if t.status is TrialStatus.TIMEOUT and t.key is None]):
            notes.append(f"Not built within the timeout, and so not compared: {_named(slow)}.")
        checked = bool(self._opened and self._opened.checked)
        if best and not checked:
            notes.append("No output was checked, since there is no reference. A wrong config can win.")
        return Tuned(
            job=self._job,
            gpu=self._shared.profile.name,
            status=artifact.status if artifact else Status.FAILED if self.done else stopped,
            artifacts=(artifact,) if artifact else (),
            error=None if best else error,
            node=self._final_node or (card.node if card else None),
            seconds=dict(self._seconds),
            _spans=tuple(self._spans),
            config=best.config if best else None,
            latency_ms=best.latency_ms if best else None,
            trials=trials,
            partial=bool(gaps) or not self.done,
            untried=self.ranking.untried,
            checked=checked,
            card=card.model if card else None,
            notes=tuple(notes),
        )

    def _gaps(self) -> list[str]:
        """Why the best config is not known, even if every one has had its turn."""
        gaps = []
        trials = [trial for key in sorted(self._unmeasured) for trial in self.ranking.trials_of(key)]
        if trials := trials + self._unbuilt:
            gaps.append(
                f"{counted(len(trials), 'config')} could not be measured, and may be faster: "
                f"{_named(trials)}. {headline(trials[0].error).rstrip('.')}. Run it again to go on."
            )
        if len(self._final_setup_failures) >= retry.CONFIRMATIONS:
            cause = headline(self._final_setup_failures[-1].error).rstrip(".")
            gaps.append(f"The final could not be held. {cause}. Run it again to go on.")
        return gaps

    def _open(self, answer: GpuReply) -> None:
        if isinstance(answer, SetupFailure):
            self._error, self.done = answer.error, True
            return
        assert isinstance(answer, CaseOpened) and self._shared.gpu_pool.card is not None
        self._opened, shared = answer, self._shared
        self._saved = SavedTrials(
            shared.cache, self._shared.gpu_pool.card, answer.fingerprint, shared.deadline, self._contexts
        )
        if self._configs is None and answer.configs is None:
            self._notes.append("There was nothing to search: no configs were given, and the call tunes none.")
            self.ranking = Ranking([{}])
            shared.build([self._job], self._built)
        elif self._configs is None and answer.configs is not None:
            self.ranking = Ranking([config.plain for config in answer.configs])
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
        trial = self.ranking.rule_out(index, status, error, key)
        if is_transient(error):
            self._unbuilt.append(trial)
        self._shared.on_trial(self._job, trial)

    def _admit(self, index: int, artifact: Artifact) -> None:
        shared, key = self._shared, artifact.key
        assert key is not None and shared.gpu_pool.card is not None
        limits = {**shared.profile.properties, **shared.profile.attributes, **shared.gpu_pool.card.limits}
        if reason := pruning.reason(artifact, limits):
            self._rule_out(index, TrialStatus.PRUNED, reason, key)
            return
        assert artifact.path is not None
        self._contexts[key] = shared.cache.context_file("/".join(artifact.path.parts[-4:]))
        if key not in shared.artifacts or artifact.status is Status.BUILT:
            shared.artifacts[key] = artifact
        if not self.ranking.enter(index, key):
            for trial in self.ranking.trials_of(key):
                if trial.config is self.ranking.configs[index]:
                    shared.on_trial(self._job, trial)
        elif not shared.fresh and (saved := self._saved.read([key])):
            self._record(key, saved[key], resumed=True)
        else:
            self._give(key)

    def _give(self, key: str) -> None:
        work = partial(self._measure, key, self._shared.artifacts[key].params)
        self._shared.gpu_pool.give(self._rank, work, partial(self._measured, key), _lost)

    def _measure(self, key: str, params: object, runner: GpuRunner) -> GpuReply:
        """On a GPU's thread."""
        setup_failures = self._setup_failures.setdefault(params, [])
        if len(last := setup_failures[-retry.CONFIRMATIONS :]) == retry.CONFIRMATIONS and len(set(last)) == 1:
            self._skipped.add(key)
            error = (
                f"{last[0].error}\nThis config was skipped, since {len(last)} before it failed in this way."
            )
            return SetupFailure(last[0].status, error)
        answer = runner.ask(self._opening, key, measurement.Launch(key, True, LAUNCHES, self.ranking.bar()))
        if not isinstance(answer, SetupFailure):
            setup_failures.clear()
            self._saved.write({key: as_measurement(answer)})
        else:
            setup_failures.append(as_measurement(answer))
        return answer

    def _measured(self, key: str, answer: GpuReply) -> None:
        (self._unmeasured.add if isinstance(answer, SetupFailure) else self._unmeasured.discard)(key)
        if self._again:
            self._again.discard(key)
        self._record(key, as_measurement(answer))
        self._advance()

    def _record(self, key: str, ran: Measurement, resumed: bool = False) -> None:
        self.ranking.record(key, ran, resumed)
        for trial in self.ranking.trials_of(key):
            self._shared.on_trial(self._job, trial)

    def _advance(self) -> None:
        if not self._opened or self.ranking.untried or self._again or self._closing:
            return
        if self._unmeasured and self._again is None:
            self._again = set(self._unmeasured)
            self._setup_failures.clear()
            # The skipped go first, or the same two could keep them out again.
            for key in sorted(self._again, key=lambda key: (key not in self._skipped, key)):
                self._give(key)
        else:
            self._closing = True
            self._hold_final()

    def _hold_final(self) -> None:
        keys = self.ranking.finalists()
        if not keys:
            self.done = True
        elif not self._shared.fresh and (saved := self._saved.read(keys, final=True)):
            self._declare_winner(saved)
        else:
            self._shared.gpu_pool.give(
                self._rank,
                partial(self._final, keys),
                self._final_held,
                lambda reason: (keys[0], _lost(reason)),
            )

    def _final(self, keys: list[str], runner: GpuRunner) -> dict[str, Measurement] | tuple[str, GpuReply]:
        """On a GPU's thread. It is one task, so that no two finalists are timed on different cards."""
        self._final_node = runner.node
        return runner.final(self._opening, keys)

    def _final_held(self, outcome: dict[str, Measurement] | tuple[str, GpuReply]) -> None:
        if isinstance(outcome, dict):
            self._saved.write(outcome, final=True)
            self._declare_winner(outcome)
            return
        key, failure = outcome
        if isinstance(failure, SetupFailure):  # dropping this finalist would crown a slower one
            self._final_setup_failures.append(as_measurement(failure))
        else:
            self._saved.write({key: as_measurement(failure)})
            self.ranking.record(key, as_measurement(failure))
        if len(self._final_setup_failures) < retry.CONFIRMATIONS:
            self._hold_final()
        else:
            self.done = True

    def _declare_winner(self, results: dict[str, Measurement]) -> None:
        self.ranking.record_final(results)
        assert self._opened is not None
        if self._opened.configs is None or self._gaps():
            self.done = True
            return
        best = self.ranking.trials()[0]
        assert best.key is not None and best.latency_ms is not None
        if (config := _plain(best.config)) is None:
            self._exported(best.key, Exported(None, "TileLang stores a config as JSON, and this one is not"))
            return
        step = measurement.Export(best.key, config, best.latency_ms)
        self._shared.gpu_pool.give(
            self._rank,
            lambda runner: runner.ask(self._opening, step.key, step),
            partial(self._exported, step.key),
            _lost,
        )

    def _exported(self, key: str, answer: GpuReply) -> None:
        shared, card = self._shared, self._shared.gpu_pool.card
        if isinstance(answer, Exported) and answer.entry and card and self._opened:
            claim = winner.Claim(str(self._job), self._opened.identity, shared.fresh, shared.winners)
            self._notes.append(winner.publish(shared.cache, answer.entry, card.model, key, claim))
            for path in answer.aliases:
                winner.publish(shared.cache, Entry(path, answer.entry.files), card.model, key, claim)
            if self._captured:
                self._notes.append(
                    "Under `set_autotune_inputs` TileLang tunes again. Make the call outside it."
                )
        else:
            why = answer.obstacle if isinstance(answer, Exported) else as_measurement(answer).error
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


def _lost(reason: str) -> SetupFailure:
    return SetupFailure(TrialStatus.CRASHED, reason)


def _named(trials: Sequence[Trial]) -> str:
    more = f"; and {len(trials) - _NAMED:,} more" * (len(trials) > _NAMED)
    return "; ".join(config_text(trial.config) for trial in trials[:_NAMED]) + more


def _no_winner(trials: Sequence[Trial]) -> str:
    if not trials:
        return "The `@autotune` kernel has no configs."
    counts = tally(Counter(str(trial.status) for trial in trials))
    return f"No config passed: {counts}.\n{trials[0].error}"
