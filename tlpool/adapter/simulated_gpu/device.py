"""Answering questions about the device from a GPU profile, in a process that sees no GPU.

A question that the profile cannot answer raises, and is also noted: libraries swallow such errors
and go on to build another kernel.

TileLang is imported only where it is needed, since a recorded program may ask torch first.
"""

import json
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from tlpool.adapter import toolchain, upstream
from tlpool.core.gpus import Profile, capability, runs
from tlpool.core.messages import warn
from tlpool.core.request import Request

# Of torch's device properties, those that describe a model and so belong in a profile.
PROPERTIES = (
    "name",
    "major",
    "minor",
    "multi_processor_count",
    "total_memory",
    "L2_cache_size",
    "shared_memory_per_block",
    "shared_memory_per_block_optin",
    "shared_memory_per_multiprocessor",
    "max_threads_per_block",
    "max_threads_per_multi_processor",
    "regs_per_multiprocessor",
    "warp_size",
    "is_integrated",
    "is_multi_gpu_board",
    "clock_rate",
    "memory_clock_rate",
    "memory_bus_width",
    "gcnArchName",
)
_OF_ONE_CARD = ("uuid", "pci_bus_id", "pci_device_id", "pci_domain_id")
# By their cudaDeviceAttr numbers.
ATTRIBUTES = {12: "max_registers_per_block", 108: "max_persisting_l2_cache_size"}
_PROPERTY_ATTRIBUTES = {
    1: "max_threads_per_block",
    8: "shared_memory_per_block",
    10: "warp_size",
    16: "multi_processor_count",
    38: "L2_cache_size",
    39: "max_threads_per_multi_processor",
    75: "major",
    76: "minor",
    81: "shared_memory_per_multiprocessor",
    82: "regs_per_multiprocessor",
    97: "shared_memory_per_block_optin",
}
# By their numbers in TVM's DeviceAttrKind.
_TVM_ATTRIBUTES = {
    1: "max_threads_per_block",
    2: "warp_size",
    3: "shared_memory_per_block",
    5: "name",
    6: "clock_rate",
    7: "multi_processor_count",
    13: "L2_cache_size",
    14: "total_memory",
}
_TVM_EXISTS, _TVM_COMPUTE_VERSION = 0, 4
_DLPACK_TYPES = {"cuda": 2, "hip": 10}
_NEEDS_A_CARD = ("memory_usage", "utilization", "temperature", "power_draw", "clock_rate", "cudart")

unanswered: list[str] = []
on_refusal: Callable[[str], None] | None = None
was_asked = False
is_rehearsal = False  # then a kernel too many is better than a stop
_installed: Profile | None = None


class Unanswered(RuntimeError):
    """Not an AttributeError, so that `getattr` with a default cannot turn it into a guess."""


def install(profile: Profile) -> None:
    """Make this process answer as that GPU would, for the rest of its life."""
    from tilelang import env

    global _installed
    _installed = profile
    card = {"kind": profile.kind, "arch" if profile.kind == "cuda" else "mcpu": profile.arch}
    target = "c" if profile.kind == "c" else resolve_target(card)
    upstream.patch("auto_detect_target", lambda _: target)
    default = env.get_default_target()
    if default != "auto" and not suits(default, profile):
        warn(
            f"{profile.name} cannot run TILELANG_DEFAULT_TARGET, "
            f"{os.environ.pop('TILELANG_DEFAULT_TARGET')}, so its kernels are built for {profile.arch}."
        )
    answer_torch(profile)
    if profile.kind != "c":
        _answer_tilelang(profile)


def resolve_target(target: Any) -> Any:
    return upstream.get("determine_target")(target, return_object=True)


def misfit(request: Request) -> str | None:
    """Why a kernel is not one for the installed GPU type, if it is not."""
    from tvm.target import Target

    target = Target(json.loads(request.target))
    if _installed is None or target.kind.name in ("c", "llvm") or _runs_on(target, _installed):
        return None
    named = target.attrs.get("arch") or target.attrs.get("mcpu") or target.kind.name
    return (
        f"The kernel fixes its own target, {named}, which {_installed.name} ({_installed.arch}) cannot run. "
        "Build it for that GPU type, or remove its `target`."
    )


def suits(default: Any, profile: Profile) -> bool:
    if default in ("cuda", "cutedsl", "hip"):  # these ask the device for the architecture
        return profile.kind == ("hip" if default == "hip" else "cuda")
    return _runs_on(resolve_target(default), profile)


def _runs_on(target: Any, profile: Profile) -> bool:
    if profile.kind == "c":
        return target.kind.name in ("c", "llvm")
    named = target.attrs.get("code") or [target.attrs.get("arch") or target.attrs.get("mcpu", profile.arch)]
    return target.kind.name == profile.kind and any(runs(profile, str(arch)) for arch in named)


def refuse(message: str) -> NoReturn:
    unanswered.append(message)
    if on_refusal:
        on_refusal(message)
    raise Unanswered(message)


def _answer(value: Any) -> Any:
    global was_asked
    was_asked = True
    return value


def figure(profile: Profile, name: str, question: str) -> Any:
    _answer(None)
    value = {**profile.properties, **profile.attributes}.get(name)
    if value is None:
        refuse(
            f"The {profile.name} profile cannot answer {question}. "
            "Use a profile file that has it: `tlpool gpus --dump` writes one from a real card."
        )
    return value


def attribute(profile: Profile, number: int) -> Any:
    name = {**ATTRIBUTES, **_PROPERTY_ATTRIBUTES}.get(number, f"number {number}")
    return figure(profile, name, f"the CUDA device attribute {name}")


def needs_a_card(question: str) -> Callable[..., NoReturn]:
    """A function that refuses this question."""
    return lambda *_, **__: refuse(
        f"{question} needs a real GPU, and this code runs with only a GPU profile."
    )


def answer_torch(profile: Profile) -> Callable[[], None]:
    """Returns what undoes it."""
    if profile.kind == "c":
        return lambda: None

    class Properties:
        def __getattr__(self, name: str) -> Any:
            if name == "gcnArchName" and profile.kind == "cuda":
                name = "name"  # as torch's CUDA builds have it
            if name not in (*PROPERTIES, *_OF_ONE_CARD, *profile.properties):
                raise AttributeError(f"torch's device properties have no attribute {name!r}")
            return figure(profile, name, f"torch.cuda.get_device_properties().{name}")

        def __repr__(self) -> str:
            return f"<device properties of the {profile.name} profile>"

    card = Properties()
    answers: dict[str, Any] = {
        "is_available": lambda: _answer(True),
        "device_count": lambda: _answer(1),
        "get_arch_list": lambda: [profile.arch.removesuffix("a")],
        "get_device_properties": lambda device=None: card,
        "get_device_name": lambda device=None: card.name,
        "get_device_capability": lambda device=None: (card.major, card.minor),
        "is_bf16_supported": lambda including_emulation=True: including_emulation or card.major >= 8,
        "is_tf32_supported": lambda: card.major >= 8,
        "_lazy_init": needs_a_card("A CUDA call that is not simulated"),
        **{name: needs_a_card(f"torch.cuda.{name}()") for name in _NEEDS_A_CARD},
    }
    stock = {name: getattr(torch.cuda, name) for name in answers if hasattr(torch.cuda, name)}
    stock_versions = {"cuda": torch.version.cuda, "hip": torch.version.hip}

    def undo() -> None:
        vars(torch.cuda).update(stock)
        vars(torch.version).update(stock_versions)

    vars(torch.cuda).update(answers)
    # Libraries tell the two vendors apart by which of these is set.
    if profile.kind == "hip":
        torch.version.cuda, torch.version.hip = None, torch.version.hip or _Version(profile, "hip")
    else:
        torch.version.hip, torch.version.cuda = None, torch.version.cuda or _cuda_version(profile)
    return undo


def _cuda_version(profile: Profile) -> Any:
    """For a CPU build of torch. A rehearsal takes nvcc's."""
    release = ".".join((toolchain.nvcc_version() or "").split(".")[:2]) if is_rehearsal else None
    return release or _Version(profile, "cuda")


class _Version:
    """Stands for the toolkit version of a torch build that is not installed: it exists, and no more."""

    def __init__(self, profile: Profile, vendor: str) -> None:
        self._message = (
            f"The {profile.name} profile cannot answer the value of torch.version.{vendor}. "
            f"Build with a {vendor.upper()} build of torch."
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._value(), name)

    def __str__(self) -> str:
        return self._value()

    def _value(self) -> str:
        # torch reads it for its own ends, as under `@torch.compile`, and builds no kernel from it.
        if sys._getframe(2).f_globals.get("__name__", "").partition(".")[0] != "torch":
            refuse(self._message)
        return "0.0"

    def _compare(self, other: Any) -> NoReturn:
        refuse(self._message)

    __getitem__ = __lt__ = __le__ = __gt__ = __ge__ = _compare


def _answer_tilelang(profile: Profile) -> None:
    def tvm_attribute(stock: Any, device: Any, kind: int, index: int, number: int) -> Any:
        if kind != _DLPACK_TYPES[profile.kind]:
            return stock(device, kind, index, number)
        if number == _TVM_EXISTS:
            return _answer(index == 0)
        if number == _TVM_COMPUTE_VERSION and profile.kind == "cuda":
            return _answer("{}.{}".format(*capability(profile.arch)))
        name = _TVM_ATTRIBUTES.get(number, f"number {number}")
        return figure(profile, name, f"TVM's device attribute {name}")

    upstream.patch("get_device_attribute", lambda _, number, device_id=0: attribute(profile, number))
    upstream.patch("get_cuda_device_properties", lambda *_, **__: torch.cuda.get_device_properties())
    upstream.patch("Device._GetDeviceAttr", tvm_attribute)
    # Some releases start CUDA as soon as they have compiled a kernel, to be ready for a launch.
    upstream.patch("get_current_device_functor", lambda *_: needs_a_card("A launch"))
    upstream.patch("IS_CUDA", True)  # TileLang asked once, while it was imported with no GPU in sight
