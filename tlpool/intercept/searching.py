"""`run --trials`: a program's `@autotune` call gets a guided search, measured in a process of its own.

The program makes each config's TIR, and the server builds it, so the kernel's function goes nowhere.
"""

import dataclasses
import functools
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

from tlpool.adapter import environment, own_search
from tlpool.cache.remote import settings
from tlpool.cache.store import Cache
from tlpool.core.recording import Recorded, RecordedKernel
from tlpool.core.request import Request
from tlpool.dispatch.executor import DEFAULT_TIMEOUT, Executor
from tlpool.fleet.gpu_connection import LocalGpuConnection
from tlpool.intercept import live
from tlpool.jobs import Job
from tlpool.process.session import Live
from tlpool.results import Status, Tuned, config_text
from tlpool.server.client import ServerDispatcher
from tlpool.server.counts import Counts
from tlpool.sources.space import Config
from tlpool.tune import winner
from tlpool.tune.guide import Guides
from tlpool.tune.spec import Limits, TuneSpec
from tlpool.tune.tuning import Tuning

_one_at_a_time = threading.Lock()


def search(
    call: own_search.TakenCall,
    options: Live,
    as_asked: Callable[[Request], RecordedKernel],
    count: Callable[[Counts], None],
) -> str:
    """Finish the call, and return what to tell the user. After an error, the call is still TileLang's."""
    configs, began = call.tuner.configs, time.monotonic()
    request = call.request(configs[0])
    if obstacle := live.obstacle_to(request):
        raise obstacle
    connection = LocalGpuConnection("" if request.kind == "c" else own_search.card_in_use())
    profile, cache = as_asked(request).gpu, Cache(environment.cache_roots())
    cache.open()

    def job_for(config: Config) -> Job:
        return Job(Recorded(Path(), as_asked(call.request(config))), _base="")

    job = Job(call.checks(), (request.key, [param.shape for param in request.params]))
    spec = TuneSpec.checked(job, configs, None, None, None, None)
    spec = dataclasses.replace(spec, exports=False, job_for=job_for)
    with _one_at_a_time:
        timeout = options.timeout or DEFAULT_TIMEOUT
        served = ServerDispatcher(options.address, None)
        executor = Executor(cache, served, timeout, served.env, is_named=True, remote=settings.current())
        try:
            limits, guides = Limits(trials=options.trials), _guides(tuple(cache.roots), profile.name)
            tuning = Tuning(executor, profile, [spec], limits, connections=[connection], guides=guides)
            (tuned,) = tuning.run()
        finally:
            executor.close(cancel=True)
    built = sum(artifact.status is Status.BUILT for artifact in tuning.artifacts.values())
    count(Counts(misses=built, built=built, seconds_waited=time.monotonic() - began))
    if tuned.config is None or tuned.latency_ms is None:
        raise RuntimeError(" ".join((tuned.error or "").splitlines()[:2]))
    if tuning.stopped or tuned.checked != call.is_checked:
        raise RuntimeError(tuning.stopped[1] if tuning.stopped else "Its reference could not be used.")
    call.finish(dict(tuned.config), tuned.latency_ms)
    _save(call, tuned, cache)
    scope = f"{len(tuned.trials):,} of {len(tuned.trials) + tuned.untried:,} configs"
    return f"{call.name} was tuned on {scope}, and the best is {config_text(tuned.config)}."


@functools.cache
def _guides(roots: tuple[Path, ...], gpu: str) -> Guides:
    """Kept, so that a call learns from the program's earlier calls of that kernel."""
    return Guides(Cache(roots), gpu, seed=0, fresh=False)


def _save(call: own_search.TakenCall, tuned: Tuned, cache: Cache) -> None:
    with tempfile.TemporaryDirectory(prefix="tlpool-") as scratch:
        if (exported := call.export(Path(scratch))) and exported.entry:
            claim = winner.Claim(call.name, tried=len(tuned.trials) * tuned.partial)
            winner.publish_all(cache, exported, str(tuned.card), str(tuned.trials[0].key), claim)
