"""Real sweeps on the `cpu` type in which the winner is hard to know, or to keep. They share few kernels."""

import pytest

from tests.support import stock
from tlpool import Job
from tlpool.core import gpus
from tlpool.pool import executor_of
from tlpool.tune.spec import Limits, TuneSpec
from tlpool.tune.tuning import Tuning

pytestmark = pytest.mark.slow

FILE = stock.KERNELS / "tunable_troubled.py"
TUNED = Job(f"{FILE}:tuned", (64,))
SLOW, FAST = {"work": 3000}, {"work": 100}


def sweep(pool, *searches):
    return Tuning(executor_of(pool), gpus.resolve("cpu"), searches, Limits()).run()


def search(job, configs=None, inputs=None):
    return TuneSpec.checked(job, configs, None, inputs, None, None)


def said(tuned):
    return " ".join(tuned.notes)


class TestOnOnePool:
    def test_set_up_that_fails_does_not_crown_a_slower_config(self, shared_pool, tmp_path, monkeypatch):
        monkeypatch.setenv("TROUBLES", str(file := tmp_path / "troubles"))

        def tune(configs, troubles, **limits):
            file.write_text(troubles)
            return shared_pool.tune(TUNED, configs, inputs=f"{FILE}:troubled_inputs", **limits)

        configs = [SLOW, {"work": 2000}, {"work": 1000}, FAST]
        assert tune([SLOW], "").ok
        lasting = tune(configs, "raise " * 20)
        assert (lasting.config, lasting.partial) == (SLOW, True)
        assert "3 configs could not be measured" in said(lasting) and "data set is away" in said(lasting)
        assert "not written for a partial sweep" in said(lasting)
        passing = tune(configs, "hang hang", timeout=5)
        assert (passing.config, passing.partial) == (FAST, False)
        assert {trial.status for trial in passing.trials} == {"ok"}

        # The trials are saved and their final is not, so that it alone meets the trouble.
        for saved in executor_of(shared_pool).cache.root.glob("tlpool/trials-*/*"):
            if '"final":true' in saved.read_text():
                saved.unlink()
        no_final = tune(configs, "raise raise")
        assert (no_final.config, no_final.partial) == (FAST, True) and "final could not" in said(no_final)

    def test_a_killed_process_or_a_full_disk_is_no_verdict_on_a_config(self, shared_pool, monkeypatch):
        killed = {"work": 100, "vice": "killed"}
        with monkeypatch.context() as patch:
            patch.setenv("SHORT_OF_MEMORY", "1")
            troubled = sweep(
                shared_pool, search(TUNED, [SLOW, killed]), search(TUNED, [SLOW, {"vice": "full disk"}])
            )
        later = shared_pool.tune(TUNED, [SLOW, killed])
        assert (later.config, later.partial) == (killed, False)
        for tuned, cause in zip(troubled, ["was killed", "No space left"], strict=True):
            assert (tuned.config, tuned.partial) == (SLOW, True)
            assert "1 config could not be measured" in said(tuned) and cause in said(tuned)

    def test_two_cases_with_one_tuner_key_keep_one_winner_and_say_so(self, shared_pool):
        both = sweep(shared_pool, *(search(Job(f"{FILE}:one_key", (n,))) for n in (64, 65)))
        kept, refused = sorted(both, key=lambda tuned: "not written" in said(tuned))
        assert "returns at once" in said(kept) and f"does not tell this case from {kept.job}" in said(refused)
        assert f"does not tell this case from {kept.job}" in said(shared_pool.tune(refused.job))
        marks = executor_of(shared_pool).cache.root.glob("*/*/autotuner/*/tlpool.json")
        (mark,) = (text for file in marks if "one_key" in (text := file.read_text()))
        assert kept.artifacts[0].key in mark
