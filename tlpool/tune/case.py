"""One case's way from its configs to its finalists. Only a task's work runs off the sweep's thread."""

import importlib
import math
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial

from tlpool.adapter.user_code.tracebacks import explain
from tlpool.core import debug_log, measurement, retry
from tlpool.core.measurement import Candidate, CaseOpened, GpuReply, Measurement, is_transient
from tlpool.jobs import Job
from tlpool.results import (
    Artifact,
    Result,
    Span,
    Status,
    Trial,
    TrialStatus,
    Tuned,
    config_text,
    headline,
    set_repro,
)
from tlpool.sources.space import Config, Space
from tlpool.tune import final, guide, pruning
from tlpool.tune.gpu_runner import GpuRunner, SetupFailure, as_measurement, lost
from tlpool.tune.ranking import Ranking
from tlpool.tune.saved_trials import SavedTrials
from tlpool.tune.search import ExhaustiveSearch, Search
from tlpool.tune.shared import Shared
from tlpool.tune.spec import TuneSpec
from tlpool.wording import counted, tally

LAUNCHES = 20
_NAMED = 5  # configs in a note


class Case:
    def __init__(self, rank: int, tune_spec: TuneSpec, opening: measurement.OpenCase, shared: Shared) -> None:
        self._rank, self._spec, self._opening, self._shared = rank, tune_spec, opening, shared
        self._job, self.kernel = tune_spec.job, guide.kernel_name(tune_spec.job)
        self.trials = shared.limits.trials or tune_spec.trials or math.inf
        self.is_guided = bool(shared.limits.is_guided or tune_spec.trials)
        self.ranking = Ranking()
        self._space = Space(tune_spec.configs) if tune_spec.configs else tune_spec.space
        self._own: dict[int, bytes] = {}  # the configs of an `@autotune` call, pickled, by their ids
        self._search: Search | None = None
        self._has_asked_all = False
        self._opened: CaseOpened | None = None
        self._saved: SavedTrials
        self._contexts: dict[str, bytes] = {}
        self._early: list[tuple[int, Artifact]] = []  # built before a GPU was ready
        self._setup_failures: dict[object, list[Measurement]] = {}
        self._skipped: set[str] = set()
        self._unmeasured: set[str] = set()  # kernels whose failure is not known to be their own
        self._unbuilt: list[Trial] = []  # likewise, configs
        self._again: set[str] | None = None  # what is left of their second round
        self._final: final.Final | None = None
        self._error: str | None = None
        self._notes: list[str] = []
        self._seconds: Counter[str] = Counter()
        self._spans: list[Span] = []
        self._progress: list[tuple[float, float]] = []

    @property
    def done(self) -> bool:
        return bool(self._error or (self._final and self._final.done))

    @property
    def is_ready(self) -> bool:
        """Whether it can ask. An `@autotune` call's configs, and hints, come from the GPU process."""
        return bool(self._opened or (self._space and not (self.is_guided and self._opening.hints)))

    @property
    def wants_more(self) -> bool:
        return not (self._has_asked_all or self._final or self._error)

    @property
    def under_way(self) -> int:
        return 0 if self._final else self.ranking.untried

    def start(self) -> None:
        self._shared.gpu_pool.give(-1, lambda runner: runner.ask(self._opening), self._open, lost)
        if self._space and not self.is_guided:
            self.ask(self._space.size)

    def ask(self, n: int) -> None:
        """Have the search choose so many configs, and start their builds."""
        search = self._search = self._search or self._begin_search()
        wanted = int(min(n, self.trials - len(self.ranking.configs)))
        first = self.ranking.add(configs := search.ask(wanted))
        self._has_asked_all = len(configs) < wanted or first + wanted >= min(self.trials, search.size)
        jobs = []
        for index, config in enumerate(configs, first):
            try:
                jobs.append((index, self._job_for(config)))
            except Exception as error:
                self._rule_out(index, TrialStatus.FAILED, explain(error))
        self._shared.build(jobs, self._built)
        if self.wants_more:  # this takes a second, which the first builds hide
            importlib.import_module("tlpool.tune.model")
        self._advance()

    def seconds_to_finish(self) -> float:
        return final.seconds_needed(self.ranking)

    def wrap_up(self) -> None:
        """Hold the final now, without the configs that are under way, unless none has passed yet."""
        if self.ranking.best and not self._final:
            self._hold_final()

    def result(self, stopped: Status, reason: str) -> Tuned:
        """`stopped` and `reason` apply if the case is not done."""
        trials = tuple(self.ranking.trials())
        best = trials[0] if trials and trials[0].status is TrialStatus.OK and not self._error else None
        artifact = self._shared.artifacts[best.key] if best and best.key else None
        card, notes = self._shared.gpu_pool.card, [*self._notes, *(self._final.notes if self._final else ())]
        error = (
            _no_winner(trials, bool(self._spec.space)) if self.done else f"{reason} No config had passed yet."
        )
        if best and not self.done:
            notes.append(f"{reason} Configs not tried: {self._untried():,}. Run it again to go on.")
        elif best and self._untried():
            notes.append(
                f"This is the best of {counted(len(trials), 'config')} that a guided search tried, in a "
                f"space of {len(trials) + self._untried():,}. Run it again with more trials or time to go on."
            )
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
        tuned = Tuned(
            job=self._job,
            gpu=self._shared.profile.name,
            status=artifact.status if artifact else Status.FAILED if self.done else stopped,
            artifacts=(artifact,) if artifact else (),
            error=None if best else self._error or error,
            node=(self._final and self._final.node) or (card.node if card else None),
            seconds=dict(self._seconds),
            _spans=tuple(self._spans),
            config=best.config if best else None,
            latency_ms=best.latency_ms if best else None,
            trials=trials,
            partial=bool(gaps or (self._untried() and not self._error)) or not self.done,
            untried=self._untried(),
            checked=checked,
            card=card.model if card else None,
            notes=tuple(notes),
            _progress=tuple(self._progress),
        )
        if trials and not best:  # the trial that its error quotes
            set_repro(tuned, trials[0].repro_command)
        return tuned

    def _untried(self) -> int:
        size = self._search.size if self._search else self._space.size if self._space else 0
        return size - len(self.ranking.configs) + self.ranking.untried

    def _begin_search(self) -> Search:
        assert self._space is not None
        if not self.is_guided:
            return ExhaustiveSearch(self._space.listed)
        if self._space.size <= self.trials < math.inf and not self._shared.limits.budget:
            return ExhaustiveSearch(list(self._space))
        hints = self._opened.hints if self._opened and self._opening.hints else self._spec.hints
        assert isinstance(hints, tuple)
        if hints and not any(name in self._space.axes for hint in hints for name in hint):
            self._notes.append("The hints were not used, since they name none of the parameters.")
        return self._shared.guides.begin(self._job, self._space, hints)

    def _job_for(self, config: Config) -> Job:
        if self._spec.job_for:
            return self._spec.job_for(config)
        if own := self._own.get(id(config)):
            return Candidate.of(self._job, {}, own)
        return Candidate.of(self._job, config) if self._spec.configs or self._spec.space else self._job

    def _gaps(self) -> list[str]:
        """Why the best config is not known, even if every one has had its turn."""
        gaps = []
        trials = [trial for key in sorted(self._unmeasured) for trial in self.ranking.trials_of(key)]
        if trials := trials + self._unbuilt:
            gaps.append(
                f"{counted(len(trials), 'config')} could not be measured, and may be faster: "
                f"{_named(trials)}. {headline(trials[0].error).rstrip('.')}. Run it again to go on."
            )
        return gaps + (self._final.gaps() if self._final else [])

    def _open(self, answer: GpuReply) -> None:
        if isinstance(answer, SetupFailure):
            self._error = answer.error
            return
        assert isinstance(answer, CaseOpened) and self._shared.gpu_pool.card is not None
        self._opened, shared = answer, self._shared
        self._saved = SavedTrials(
            shared.cache, self._shared.gpu_pool.card, answer.fingerprint, shared.deadline, self._contexts
        )
        if self._space is None:
            if answer.configs is None:
                self._notes.append(
                    "There was nothing to search: no configs were given, and the call tunes none."
                )
            self._own = {id(config.plain): config.pickled for config in answer.configs or ()}
            self._space = Space([{}] if answer.configs is None else [each.plain for each in answer.configs])
            if not self.is_guided:
                self.ask(self._space.size)
        for index, artifact in self._early:
            self._admit(index, artifact)
        self._advance()

    def _built(self, index: int, result: Result) -> None:
        self._seconds.update(result.seconds)
        self._spans += result._spans
        if self._final:  # time ran out
            return
        kernels = [each for each in result.artifacts if each.config is not None] or result.artifacts
        if not result.ok:
            set_repro(self._rule_out(index, TrialStatus(result.status), result.error), result.repro_command)
        elif len(kernels) != 1:
            error = f"The job asks for {len(kernels)} kernels, and only a job with one can be tuned."
            self._rule_out(index, TrialStatus.FAILED, error)
        elif self._opened:
            self._admit(index, kernels[0])
        else:
            self._early.append((index, kernels[0]))
        self._advance()

    def _rule_out(
        self, index: int, status: TrialStatus, error: str | None, built: Artifact | None = None
    ) -> Trial:
        trial = self.ranking.rule_out(index, status, error, built.key if built else None)
        if is_transient(error):
            self._unbuilt.append(trial)
        self._tell(trial, built, is_its_own=not is_transient(error))
        return trial

    def _tell(self, trial: Trial, built: Artifact | None, is_its_own: bool) -> None:
        debug_log.debug(
            "%s with %s: %s, %s",
            self._job,
            trial.config,
            trial.status,
            trial.error or f"{trial.latency_ms} ms",
        )
        if self._search and is_its_own:
            self._search.tell(trial, built)
        if best := self.ranking.best:  # only the changes, and the last moment
            is_flat = [ms for _, ms in self._progress[-2:]] == [best, best]
            self._progress[len(self._progress) - is_flat :] = [(time.monotonic() - self._shared.began, best)]
        self._shared.on_trial(self._job, trial)

    def _admit(self, index: int, artifact: Artifact) -> None:
        shared, key = self._shared, artifact.key
        assert key is not None and shared.gpu_pool.card is not None
        limits = {**shared.profile.properties, **shared.profile.attributes, **shared.gpu_pool.card.limits}
        if reason := pruning.reason(artifact, limits):
            self._rule_out(index, TrialStatus.PRUNED, reason, artifact)
            return
        assert artifact.path is not None
        self._contexts[key] = shared.cache.context_file("/".join(artifact.path.parts[-4:]))
        if key not in shared.artifacts or artifact.status is Status.BUILT:
            shared.artifacts[key] = artifact
        if not self.ranking.enter(index, key):
            for trial in self.ranking.trials_of(key):
                if trial.config is self.ranking.configs[index]:
                    self._tell(trial, artifact, is_its_own=key not in self._unmeasured)
        elif not shared.limits.fresh and (saved := self._saved.read([key])):
            self._record(key, saved[key], resumed=True)
        else:
            self._give(key)

    def _give(self, key: str) -> None:
        work = partial(self._measure, key, self._shared.artifacts[key].params)
        self._shared.gpu_pool.give(self._rank, work, partial(self._measured, key), lost)

    def _measure(self, key: str, params: object, runner: GpuRunner) -> GpuReply:
        """On a GPU's thread."""
        if self._final:
            return lost("time ran out")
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
        if self._final:
            return
        (self._unmeasured.add if isinstance(answer, SetupFailure) else self._unmeasured.discard)(key)
        if self._again:
            self._again.discard(key)
        self._record(key, as_measurement(answer))
        self._advance()

    def _record(self, key: str, ran: Measurement, resumed: bool = False) -> None:
        self.ranking.record(key, ran, resumed)
        for trial in self.ranking.trials_of(key):
            self._tell(trial, self._shared.artifacts[key], is_its_own=key not in self._unmeasured)

    def _advance(self) -> None:
        if not self._opened or self.wants_more or self.ranking.untried or self._again or self._final:
            return
        if self._unmeasured and self._again is None:
            self._again = set(self._unmeasured)
            self._setup_failures.clear()
            # The skipped go first, or the same two could keep them out again.
            for key in sorted(self._again, key=lambda key: (key not in self._skipped, key)):
                self._give(key)
        else:
            self._hold_final()

    def _hold_final(self) -> None:
        assert self._opened is not None
        exports = self._spec.exports and self._opened.configs is not None and not self._gaps()
        tried = len(self.ranking.configs) - self.ranking.untried if self._untried() else 0
        case = self._rank, self._spec, self._opening, self._opened, self.ranking, self._saved
        self._final = final.Final(*case, self._shared, exports, tried)
        self._final.hold()


def _named(trials: Sequence[Trial]) -> str:
    more = f"; and {len(trials) - _NAMED:,} more" * (len(trials) > _NAMED)
    return "; ".join(config_text(trial.config) for trial in trials[:_NAMED]) + more


def _no_winner(trials: Sequence[Trial], is_given: bool) -> str:
    if not trials:
        return (
            "No config was found that the constraints allow."
            if is_given
            else "The `@autotune` kernel has no configs."
        )
    counts = tally(Counter(str(trial.status) for trial in trials))
    return f"No config passed: {counts}.\n{trials[0].error}"
