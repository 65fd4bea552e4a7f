"""Doing a saved job in this very process, with no speed-up, so that stock TileLang's own error comes out."""

import faulthandler
import os
import shlex
import shutil
import signal
import sys
import tempfile
import traceback
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from tlpool.adapter import context, startup
from tlpool.cache.failures import SavedFailure
from tlpool.core.header_copies import HeaderCopies
from tlpool.core.messages import Code
from tlpool.process import fork_server, limits, tree
from tlpool.worker import forked, imports
from tlpool.worker.parents import WARM_ENV

if TYPE_CHECKING:
    from tlpool.adapter.capture import Captured

_SOURCES = (".cu", ".cpp", ".cc", ".c")


class Foreground:
    """It changes the process for good. Whatever the job or TileLang raises, its methods raise."""

    def __init__(self, failure: SavedFailure, scratch: Path, kept: Path, say: Callable[[str], None]) -> None:
        self._failure, self._scratch, self._kept, self._say = failure, scratch, kept, say
        self._building: Path | None = None  # where the sources of the kernel in hand go
        self._names: dict[str, str] = {}  # of their copies there
        self.built: list[str] = []  # their keys

    def start(self) -> None:
        """Import TileLang as a worker does."""
        os.environ.update(WARM_ENV, TILELANG_CACHE_DIR=str(self._scratch / "unused"))
        os.environ.update({limits.SPEEDUPS_OFF: "all", tree.MARK: self._scratch.name})
        os.environ["TMPDIR"] = tempfile.tempdir = str(self._scratch)
        startup.start(self._scratch)
        _show_where_it_ends()
        sys.addaudithook(self._hear)
        forked.enter(self._failure.call.environment, self._scratch)

    def build_recorded(self, headers: Code | None) -> None:
        from tlpool.adapter.lowering import lower

        assert self._failure.recorded is not None
        if headers:
            copies = HeaderCopies(str(self._scratch / "headers"), context.working_folder())
            copies.write(headers.files)
            os.environ.update(copies.environment())
        self._build(lower.restore(self._failure.recorded.request))

    def run_job(self) -> None:
        """Build the kernel that failed. If the job no longer asks for it, as after an edit, build all."""
        from tlpool.adapter import capture
        from tlpool.adapter.lowering import lower
        from tlpool.adapter.simulated_gpu import unsupported
        from tlpool.adapter.user_code import elaborate
        from tlpool.worker import subprocesses

        call, key, errors = self._failure.call, self._failure.key, []

        def build_under_callbacks(captured: "Captured") -> None:
            if captured.request.callbacks and captured.request.key == key:
                try:
                    self._build(captured)
                except Exception as error:  # the job's own code must not catch it
                    errors.append(error)

        imports.prepare(call.origin, None)
        recorder = capture.begin()
        recorder.on_request = build_under_callbacks
        with subprocesses.collected(call.environment, self._scratch):
            module = imports.load(call.origin.module, call.origin) if call.origin.module else None
            recorder.end_import()
            recorder.only_config = self._failure.config
            hint = elaborate.run(call, module)
            subprocesses.wait()
        if errors:
            raise errors[0]
        forked.check_answers()
        if caught := unsupported.caught():
            raise RuntimeError(caught)
        if not (own := [each for each in recorder.asked if not each.at_import]):
            raise LookupError(f"The job asked TileLang for no kernel.{hint}")
        wanted = [each for each in own if each.request and each.request.key == key] or own
        for each in () if self.built else wanted:
            if each.error or not each.request:
                raise RuntimeError(each.error)
            self._build(recorder.captured.get(each.request.key) or lower.restore(each.request))

    def _build(self, captured: "Captured") -> None:
        from tlpool.adapter.lowering import lower

        request = captured.request
        self._building = folder = self._kept / request.key[:12]
        self._names.clear()
        self._kept.mkdir(0o700, exist_ok=True)
        folder.mkdir(exist_ok=True)
        if request.script:
            (folder / "tir.txt").write_bytes(zlib.decompress(request.script))
        self._say(f"building {request}, with its sources in {folder}")
        context.adopt(request.context)
        try:
            plan = lower.lower(captured, Path(tempfile.mkdtemp()), folder)
        finally:
            self._building = None
        forked.check_answers()
        for entry in (each for each in plan.entries if each.path == request.entry):
            for name, data in entry.files.items():  # those that no compiler was given
                stem = name.partition(".")[0]
                if stem in ("device_kernel", "host_kernel") and not self._has_copied(stem):
                    (folder / name).write_bytes(data)
        self.built.append(request.key)

    def _has_copied(self, stem: str) -> bool:
        return any(name.startswith(stem) for name in self._names.values())

    def _hear(self, event: str, args: tuple[Any, ...]) -> None:
        """Copy a source before its compiler starts: that may never end, and TileLang deletes the file."""
        if event != "subprocess.Popen" or not self._building:
            return
        words = [os.fsdecode(word) for word in args[1]] if isinstance(args[1], list | tuple) else []
        sources = [word for word in words if word.endswith(_SOURCES) and os.path.isfile(word)]
        for source in sources:
            suffix = os.path.splitext(source)[1]
            stem = "device_kernel" if suffix == ".cu" else "host_kernel"
            name = os.path.basename(source) if self._has_copied(stem) else stem + suffix
            name = self._names.setdefault(source, name)
            words[words.index(source)] = str(shutil.copyfile(source, self._building / name))
        if sources:
            self._say(f"running {shlex.join(words)}")


def _show_where_it_ends() -> None:
    """A hang in native code never comes back to Python, so a signal prints the stack and then kills."""
    fork_server.report_crashes()
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) is signal.default_int_handler:  # a debugger's own handler stays
            signal.signal(number, signal.SIG_DFL)
            faulthandler.register(number, chain=True)
    owner, stock_exit = os.getpid(), os._exit

    def exit_as_failed(status: int) -> NoReturn:
        if os.getpid() == owner:
            traceback.print_stack(sys._getframe(1))
            print(f"The job ended its process with os._exit({status}).", file=sys.stderr, flush=True)
        stock_exit(1 if os.getpid() == owner else status)

    os._exit = exit_as_failed
