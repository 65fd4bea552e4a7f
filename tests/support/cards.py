"""Sweeps whose builds and cards are simulated, for the logic that decides what is measured, and where."""

import hashlib
import json
import threading
from concurrent.futures import Future
from types import SimpleNamespace
from unittest import mock

from tlpool import Artifact, Result, Status
from tlpool.cache.store import Cache
from tlpool.core import gpus, measurement
from tlpool.core.measurement import Card, CaseOpened, Launch, Loaded, Measurement
from tlpool.dispatch.calls import Packer
from tlpool.process.handle import WorkerGone
from tlpool.results import TrialStatus
from tlpool.tune import steps, tuning
from tlpool.tune.case import LAUNCHES
from tlpool.tune.gpu_runner import GpuRunner
from tlpool.tune.spec import Limits, TuneSpec

H100 = gpus.resolve("H100")


class SimulatedCard:
    def __init__(self, node, slowdown=1, on_launch=lambda card: None):
        self.node, self.slowdown, self.on_launch = node, slowdown, on_launch
        self.screened, self.timed_again, self.is_lost = [], [], False

    def open(self):
        if self.is_lost:
            raise WorkerGone("the node died")

    def close(self):
        pass


def simulated_sweep(
    root, cases, cards, latency=lambda ms: ms, version="", stalls=lambda **_: False, **limits
):
    """Each case is a `TuneSpec`, or a job and its configs. `latency` takes a job's keywords.

    The cards take the first kernels in their order. A latency of None fails the build, and the build of
    a config that `stalls` never ends.
    """
    root.mkdir(exist_ok=True)
    keywords, has_worked = {}, [threading.Event() for _ in cards]

    def submit(groups, timeout=None, priority=0):
        for job in groups[0].jobs:
            key = hashlib.sha256(json.dumps([job.kwargs, version]).encode()).hexdigest()
            keywords[key], future = job.kwargs, Future()
            outcome = {"status": Status.FAILED, "error": "no such tile"}
            if latency(**job.kwargs) is not None:
                artifact = Artifact(status=Status.BUILT, name="f", key=key, path=root / "a/b/kernels" / key)
                outcome = {"status": Status.BUILT, "artifacts": (artifact,)}
            if not stalls(**job.kwargs):
                future.set_result(Result(job=job, gpu=H100.name, **outcome))
            yield future

    class Runner(GpuRunner):
        def _exchange(self, step, timeout):
            card, number = self.connection, cards.index(self.connection)
            card.open()
            if isinstance(step, measurement.Begin):
                assert not number or has_worked[number - 1].wait(30)
                return Card(H100.properties["name"], "sm_90a", "580", card.node)
            if not isinstance(step, Launch):
                return CaseOpened("", True, None) if isinstance(step, measurement.OpenCase) else Loaded()
            has_worked[number].set()
            assert has_worked[-1].wait(30)
            (card.screened if step.launches == LAUNCHES else card.timed_again).append(keywords[step.key])
            card.on_launch(card)
            return Measurement(TrialStatus.OK, None, (latency(**keywords[step.key]) * card.slowdown,) * 3)

    executor = SimpleNamespace(
        cache=Cache([root]),
        submit=submit,
        packer=Packer,
        admit=id,
        push=id,
        timeout=60,
        on_cluster=False,
        closed=False,
    )
    specs = [
        case if isinstance(case, TuneSpec) else TuneSpec.checked(*case, None, None, None, None)
        for case in cases
    ]
    with (
        mock.patch.multiple(tuning, GpuRunner=Runner, local_gpus=lambda profile: cards),
        mock.patch.object(steps, "load", lambda cache, artifact: None),
    ):
        return tuning.Tuning(executor, H100, specs, Limits(**limits)).run()
