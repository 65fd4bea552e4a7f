"""The fleet on this machine."""

import socket
import threading
from collections.abc import Callable, Mapping, Sequence

from tlpool.adapter import toolchain
from tlpool.core import debug_log, messages, retry
from tlpool.core.gpus import Profile
from tlpool.fleet.interface import (
    EVENT,
    FleetEvent,
    NoEligibleNode,
    WorkerLeft,
    WorkerMessage,
    WorkerOffer,
    log_speedups,
)
from tlpool.process import capacity, framing, limits
from tlpool.process.handle import WorkerGone, WorkerHandle


class LocalFleet:
    """One worker, started again if it dies."""

    ships_code = False

    def __init__(
        self,
        emit: Callable[[FleetEvent], None],
        cores: int | None,
        batch: bool,
        env: Mapping[str, str],
        is_resident: bool = False,
    ) -> None:
        limits.settings()  # refuses a bad one here, and not in the worker
        self._emit, self._env = emit, env
        self._start = messages.Start(socket.gethostname(), batch, is_resident=is_resident)
        self._cores = cores or capacity.default_cores()
        self._gpus: frozenset[str] = frozenset()
        self._lock = threading.Lock()
        self._handle: WorkerHandle | None = None
        self._name = ""
        self._ready = self._closed = False
        self._fault: str | None = None
        self.unbuilt: Mapping[str, str] = {}  # as in `Ready`
        self._thread = threading.Thread(target=self._keep_worker, name="tlpool-worker", daemon=True)

    def admit(self, profile: Profile) -> None:
        toolchain.require(profile)
        with self._lock:
            if not self._gpus:
                self._thread.start()
            self._gpus |= {profile.name}
            self._offer()

    def send(self, worker: str, command: messages.Command) -> None:
        with self._lock:
            handle = self._handle if worker == self._name else None
        if handle:
            handle.send(framing.encode(command))

    def note_demand(self, queued: Mapping[str, int], load: Mapping[str, int]) -> None:
        for gpu in queued if self._fault else ():
            self._emit(NoEligibleNode(gpu, self._fault or ""))

    def replicate(self, gpu: str, entries: Sequence[str]) -> None:
        """This machine is the only node."""

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if self._handle:
            self._handle.close()

    def _offer(self) -> None:
        if self._ready:
            self._emit(WorkerOffer(self._name, self._start.node, self._gpus, self._cores))

    def _keep_worker(self) -> None:
        generation = false_starts = 0
        while not self._closed and not self._fault:
            generation += 1
            try:
                self._run_worker(f"local-{generation}")
            except (WorkerGone, OSError) as gone:
                false_starts = 0 if self._ready else false_starts + 1
                if false_starts == retry.ATTEMPTS:
                    self._fault = f"The worker cannot start: {gone}."
                reason = str(gone)
            except Exception as error:  # or the jobs would wait for ever
                reason = self._fault = f"The worker cannot be used: {error!r}."
            else:
                reason = self._fault or "the pool closed"
            with self._lock:
                self._ready = False
                self._emit(WorkerLeft(self._name, reason))
            if self._handle:
                self._handle.close()

    def _run_worker(self, name: str) -> None:
        with self._lock:
            if self._closed:
                return
            self._name = name
            handle = self._handle = WorkerHandle(env=self._env)
        debug_log.info("worker %s starts on %s cores, and imports TileLang", name, self._cores)
        for command in (self._start, messages.SetCores(self._cores)):
            handle.send(framing.encode(command))
        while True:
            match event := EVENT.decode(handle.receive()):
                case messages.Ready():
                    self.unbuilt = event.unbuilt
                    log_speedups(name, event)
                    with self._lock:
                        self._ready = True
                        self._offer()
                case messages.Broken():
                    self._fault = event.error
                    return
                case messages.Heartbeat():
                    pass
                case _:
                    self._emit(WorkerMessage(name, event))
