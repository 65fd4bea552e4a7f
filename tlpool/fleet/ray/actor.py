"""The Ray actor: it owns a node's worker process and that node's cache, and holds no core or GPU."""

import importlib.util
import os
import queue
import threading
from collections.abc import Mapping, Sequence

from tlpool.cache.store import Cache, roots_from
from tlpool.core import user_files
from tlpool.core.messages import Entry
from tlpool.fleet import placement
from tlpool.process import capacity
from tlpool.process.handle import WorkerGone, WorkerHandle

_MAX_REPLY_BYTES = 8 << 20


class NodeActor:
    def __init__(self) -> None:
        self._handle: WorkerHandle | None = None
        self._event: queue.SimpleQueue[bytes | str] = queue.SimpleQueue()
        self._cache: Cache | None = None

    def describe(self, settings: Mapping[str, str]) -> tuple[placement.NodeFacts, int]:
        """Also how many compiles the node has memory for."""
        os.environ.update(settings)
        self._handle = WorkerHandle()  # its Python starts meanwhile, and then waits for `start`
        return placement.own_facts(), capacity.cores_for_memory()

    def start(self, commands: Sequence[bytes]) -> None:
        threading.Thread(target=self._listen, args=[self._handle], daemon=True).start()
        self.send(commands)

    def send(self, commands: Sequence[bytes]) -> None:
        assert self._handle is not None
        for command in commands:
            self._handle.send(command)

    def receive(self) -> list[bytes | str]:
        """At least one message; the worker's heartbeat sees to that. Text says why the worker is gone."""
        event = [self._event.get()]
        size = len(event[0])
        while size < _MAX_REPLY_BYTES and not self._event.empty():
            event.append(self._event.get())
            size += len(event[-1])
        return event

    def close(self) -> None:
        if self._handle:
            self._handle.close()

    def has_package(self, name: str) -> bool:
        spec = importlib.util.find_spec(name)
        return bool(spec and spec.origin and user_files.is_installed(spec.origin))

    def lacks(self, contexts: Mapping[str, bytes]) -> list[str]:
        """The entries that are absent here, or that were built in another context."""
        cache = self._own_cache()
        return [
            path for path in contexts if not cache.find(path) or cache.context_file(path) != contexts[path]
        ]

    def install(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            self._own_cache().publish(entry)

    def _own_cache(self) -> Cache:
        if self._cache is None:
            cache = Cache(roots_from(None))
            cache.open_for_writing()
            self._cache = cache
        return self._cache

    def _listen(self, handle: WorkerHandle) -> None:
        try:
            while True:
                self._event.put(handle.receive())
        except WorkerGone as gone:
            handle.close()
            self._event.put(str(gone))
