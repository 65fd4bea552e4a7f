"""The kernels that a job asks for in other processes and threads.

Its forks and the Python programs that it starts add theirs to a recording, as under `tlpool record -g`.
"""

import contextlib
import multiprocessing
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

from tlpool.adapter import capture, environment
from tlpool.adapter.simulated_gpu import device, unsupported
from tlpool.core import recording
from tlpool.core.messages import JobEnvironment, KernelRequest, warn
from tlpool.process.session import VARIABLE, Journal, Notice, Session


@contextlib.contextmanager
def collected(context: JobEnvironment, folder: Path) -> Iterator[None]:
    """Afterwards the current recorder holds them too, and `unsupported.errors` holds what stopped any."""
    recorder, owner, output = capture.recorder, os.getpid(), folder / "others.tlrec"
    gpu = context.profile
    session = Session(str(folder / "journal"), str(output), gpu, context.env)
    Path(session.journal).touch()
    on_request = recorder.on_request

    def note(captured: capture.Captured) -> None:
        on_request(captured)
        if os.getpid() != owner:
            kernel = recording.RecordedKernel(
                captured.request, gpu, {}, capture.tuner_name(), environment.moved_cache()
            )
            recording.RecordingWriter(output).add(kernel)

    def refused(question: str) -> None:
        if os.getpid() != owner:
            session.tell(Notice.ERROR, question)

    recorder.on_request = note
    device.on_refusal = unsupported.on_error = refused
    os.environ.pop(VARIABLE, None)  # the caller's own sessions watch the caller
    try:
        with session.entered():
            yield
    finally:
        if os.getpid() != owner:  # a fork that came back from the job
            os._exit(0)
    for kind, text in Journal(session).unread():
        if kind is Notice.WARNING:
            warn(text)
        elif kind not in (Notice.ASKED, Notice.COVERAGE):
            unsupported.errors.append(text)
    tuners: dict[str | None, int | None] = {None: None}
    for kernel in recording.read(output) if output.exists() else ():
        if kernel.request.key not in recorder.captured:
            tuner = tuners.setdefault(kernel.tuner, next(capture.tuners))
            misfit = device.misfit(kernel.request)
            recorder.asked.append(KernelRequest(kernel.request, misfit, tuner, cache_dir=kernel.cache_dir))


def can_fork() -> bool:
    """False if a thread or a process is at work that a fork of this one would lack."""
    monitors = sum(type(thread).__name__ == "TMonitor" for thread in threading.enumerate())  # tqdm's
    return len(os.listdir("/proc/self/task")) <= 1 + monitors and not multiprocessing.active_children()


def wait() -> None:
    """Wait for what Python waits for before it exits, and name what may still ask for a kernel."""
    if any(not thread.daemon for thread in set(threading.enumerate()) - {threading.current_thread()}):
        threading._shutdown()  # type: ignore[attr-defined]  # it also ends idle executors
    children = multiprocessing.active_children()
    for child in children:
        if not child.daemon:
            child.join()
    with contextlib.suppress(ChildProcessError, psutil.Error):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # raises if there is no child
        for process in psutil.Process().children():
            if process.pid not in {child.pid for child in children} and _may_ask(process):
                warn(
                    "A job left a fork or a Python program running. Any kernel that it asks for "
                    "later is not built. Wait for it in the job."
                )


def _may_ask(process: psutil.Process) -> bool:
    return (
        process.status() != psutil.STATUS_ZOMBIE
        and process.exe() == os.path.realpath(sys.executable)
        and "from multiprocessing." not in " ".join(process.cmdline())  # its tracker, or its fork server
    )
