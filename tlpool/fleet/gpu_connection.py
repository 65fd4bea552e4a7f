"""What a sweep needs of a GPU, wherever it is, and the GPUs of this machine."""

import fcntl
import os
import threading
from typing import Protocol

from tlpool.core import gpus
from tlpool.errors import SetupError, log
from tlpool.process.handle import WorkerGone, WorkerHandle

SUPERVISOR = "tlpool.tune.gpu_supervisor"
LOCK_FOLDER = "/tmp"  # not TMPDIR: every user of the machine must find the same file


class GpuConnection(Protocol):
    """The way to one GPU's supervisor. Its calls raise WorkerGone."""

    def open(self) -> None:
        """Wait until the GPU is reserved, and start a supervisor in place of any earlier one."""

    def send(self, command: bytes) -> None: ...

    def receive(self) -> bytes: ...

    def close(self) -> None:
        """Give the GPU back for good. Any thread may call this."""


class LocalGpuConnection:
    def __init__(self, device: str, reserved: bool = False) -> None:
        """An empty `device` is the CPU, which nobody reserves. On a cluster, Ray has `reserved` it."""
        self._device, self._needs_lock = device, bool(device) and not reserved
        self._handle: WorkerHandle | None = None
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._reservation: int | None = None

    def open(self) -> None:
        if not self._reserve():
            log.warning(f"Another tlpool process is measuring on {self._device}. Waiting for it.")
            while not self._reserve():
                self._closed.wait(0.2)
        with self._lock:
            self._check_open()
            if self._handle:
                self._handle.close()
            self._handle = WorkerHandle(SUPERVISOR, self._device)

    def send(self, command: bytes) -> None:
        assert self._handle is not None
        self._handle.send(command)

    def receive(self) -> bytes:
        assert self._handle is not None
        return self._handle.receive()

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            if self._handle:
                self._handle.close()
            if self._reservation is not None:
                os.close(self._reservation)
                self._reservation = None

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise WorkerGone("the sweep has ended")

    def _reserve(self) -> bool:
        with self._lock:
            self._check_open()
            if not self._needs_lock:
                return True
            if self._reservation is None:
                self._reservation = _open_lock(os.path.join(LOCK_FOLDER, f"tlpool-{self._device}.lock"))
            try:
                fcntl.flock(self._reservation, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            return True


def _open_lock(path: str) -> int:
    try:  # in a sticky folder, Linux refuses O_CREAT on another user's file
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    except FileNotFoundError:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_CREAT)
        os.fchmod(descriptor, 0o444)
        return descriptor


def local_gpus(profile: gpus.Profile) -> list[GpuConnection]:
    if profile.kind == "c":
        return [LocalGpuConnection("")]
    if not (fitting := local_cards_of(profile)):
        found = ", ".join(sorted({card.name for card in _visible_cards()})) or "no GPU"
        raise SetupError(
            f"Tuning for {profile.name} needs such a card, and this machine shows {found}. Run it where "
            "the card is, or give a cluster's address. `tlpool warm` builds the configs anywhere."
        )
    return [LocalGpuConnection(card.uuid) for card in fitting if card.name == fitting[0].name]


def local_cards_of(profile: gpus.Profile) -> list[gpus.LocalCard]:
    cards = _visible_cards() if profile.kind == "cuda" else []
    return [
        card for card in cards if is_of_type(card.name, f"sm_{card.capability.replace('.', '')}", profile)
    ]


def _visible_cards() -> list[gpus.LocalCard]:
    return gpus.visible(gpus.local_cards(), os.environ.get("CUDA_VISIBLE_DEVICES"))


def is_of_type(model: str, arch: str, profile: gpus.Profile) -> bool:
    """A profile that names no card, such as a bare architecture, takes any of that architecture."""
    if profile.kind == "c":
        return True
    named = profile.properties.get("name", model)
    same_model = named == model or gpus.find(model) == profile
    return same_model and gpus.capability(arch) == gpus.capability(profile.arch)
