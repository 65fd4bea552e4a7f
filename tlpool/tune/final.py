"""The end of a case: its finalists meet on one GPU, and the winner is written for TileLang's tuner."""

from dataclasses import dataclass, field
from functools import partial

from tlpool.core import measurement, retry
from tlpool.core.measurement import CaseOpened, Exported, GpuReply, Measurement
from tlpool.results import headline
from tlpool.tune import winner
from tlpool.tune.gpu_runner import FINAL_LAUNCHES, FINAL_ROUNDS, GpuRunner, SetupFailure, as_measurement, lost
from tlpool.tune.ranking import Ranking
from tlpool.tune.saved_trials import SavedTrials
from tlpool.tune.shared import Shared
from tlpool.tune.spec import TuneSpec

FinalOutcome = dict[str, Measurement] | tuple[str, GpuReply]


def seconds_needed(ranking: Ranking) -> float:
    """A generous guess, for a budget to keep."""
    turn_ms = 15 + min((ranking.best or 0) * FINAL_LAUNCHES, 100) + (ranking.best or 0) * 4
    return 0.3 + len(ranking.finalists()) * FINAL_ROUNDS * turn_ms / 1000


@dataclass
class Final:
    rank: int
    spec: TuneSpec
    opening: measurement.OpenCase
    opened: CaseOpened
    ranking: Ranking
    saved: SavedTrials
    shared: Shared
    exports: bool
    tried: int  # how many configs, if that was only a part of the space
    done: bool = False
    node: str | None = None
    notes: list[str] = field(default_factory=list)
    _setup_failures: list[Measurement] = field(default_factory=list)

    def gaps(self) -> list[str]:
        if len(self._setup_failures) < retry.CONFIRMATIONS:
            return []
        cause = headline(self._setup_failures[-1].error).rstrip(".")
        return [f"The final could not be held. {cause}. Run it again to go on."]

    def hold(self) -> None:
        keys = self.ranking.finalists()
        if not keys:
            self.done = True
        elif not self.shared.limits.fresh and (saved := self.saved.read(keys, final=True)):
            self._declare_winner(saved)
        else:
            work = partial(self._time, keys)
            self.shared.gpu_pool.give(self.rank, work, self._held, lambda reason: (keys[0], lost(reason)))

    def _time(self, keys: list[str], runner: GpuRunner) -> FinalOutcome:
        """On a GPU's thread. It is one task, so that no two finalists are timed on different cards."""
        self.node = runner.node
        return runner.final(self.opening, keys)

    def _held(self, outcome: FinalOutcome) -> None:
        if isinstance(outcome, dict):
            self.saved.write(outcome, final=True)
            self._declare_winner(outcome)
            return
        key, failure = outcome
        if isinstance(failure, SetupFailure):  # dropping this finalist would crown a slower one
            self._setup_failures.append(as_measurement(failure))
        else:
            self.saved.write({key: as_measurement(failure)})
            self.ranking.record(key, as_measurement(failure))
        if self.gaps():
            self.done = True
        else:
            self.hold()

    def _declare_winner(self, results: dict[str, Measurement]) -> None:
        self.ranking.record_final(results)
        if not self.exports:
            self.done = True
            return
        best = self.ranking.trials()[0]
        assert best.key is not None and best.latency_ms is not None
        if (config := winner.as_stored(best.config)) is None:
            self._exported(best.key, Exported(None, "TileLang stores a config as JSON, and this one is not"))
            return
        step = measurement.Export(best.key, config, best.latency_ms)
        self.shared.gpu_pool.give(
            self.rank,
            lambda runner: runner.ask(self.opening, step.key, step),
            partial(self._exported, step.key),
            lost,
        )

    def _exported(self, key: str, answer: GpuReply) -> None:
        shared, card = self.shared, self.shared.gpu_pool.card
        if isinstance(answer, Exported) and answer.entry and card:
            job, fresh = str(self.spec.job), shared.limits.fresh
            claim = winner.Claim(job, self.opened.identity, fresh, shared.winners, self.tried)
            self.notes.append(winner.publish_all(shared.cache, answer, card.model, key, claim))
            if self.spec.captured:
                self.notes.append(
                    "Under `set_autotune_inputs` TileLang tunes again. Make the call outside it."
                )
        else:
            why = answer.obstacle if isinstance(answer, Exported) else as_measurement(answer).error
            self.notes.append(
                f"The unmodified `@autotune` call will tune again: {why}. Pass it the winning config instead."
            )
        self.done = True
