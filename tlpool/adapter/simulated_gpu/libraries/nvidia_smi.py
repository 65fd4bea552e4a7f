"""Answering for `nvidia-smi`, which lists a machine's real cards whatever CUDA_VISIBLE_DEVICES says."""

import functools
import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from typing import Any

from tlpool.adapter.simulated_gpu import device
from tlpool.adapter.simulated_gpu.libraries import card
from tlpool.core.gpus import Profile

_PROGRAM = "nvidia-smi"


def install(profile: Profile) -> None:
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def start_instead(self: Any, args: Any, *rest: Any, **options: Any) -> None:
        if isinstance(args, str) and options.get("shell"):
            if match := re.match(rf"\s*(\S*/)?{_PROGRAM}\b(?P<options>[^|;&<>]*?)(?=\s\d>|[|;&<>]|$)", args):
                args = shlex.join(_stand_in(profile, shlex.split(match["options"]))) + args[match.end() :]
        else:
            args = [args] if isinstance(args, str) and os.path.basename(args) == _PROGRAM else args
            if isinstance(args, list | tuple) and args and os.path.basename(str(args[0])) == _PROGRAM:
                args = _stand_in(profile, [str(word) for word in args[1:]])
        start(self, args, *rest, **options)

    subprocess.Popen.__init__ = start_instead  # type: ignore[method-assign]


def _stand_in(profile: Profile, options: Sequence[str]) -> list[str]:
    """A command that prints the answer."""
    try:
        return ["/bin/sh", "-c", 'printf "%s\\n" "$@"', _PROGRAM, *_lines(profile, options)]
    except device.Unanswered as refusal:
        return ["/bin/sh", "-c", 'printf "%s\\n" "$1" >&2; exit 3', _PROGRAM, str(refusal)]


def _lines(profile: Profile, options: Sequence[str]) -> list[str]:
    def figure(name: str) -> Any:
        return device.figure(profile, name, f"{_PROGRAM}'s question about {name}")

    def field(name: str) -> tuple[Any, str]:
        match name:
            case "index":
                return 0, ""
            case "count":
                return card.COUNT, ""
            case "uuid" | "gpu_uuid":
                return card.uuid(0), ""
            case "name" | "gpu_name":
                return figure("name"), ""
            case "compute_cap":
                return f"{figure('major')}.{figure('minor')}", ""
            case "memory.total" | "memory.free":
                return figure("total_memory") >> 20, "MiB"
            case "memory.used":
                return 0, "MiB"
            case "clocks.max.sm":
                return figure("clock_rate") // 1000, "MHz"
            case "clocks.max.mem" | "clocks.max.memory":
                return figure("memory_clock_rate") // 1000, "MHz"
        return figure(name), ""

    line = " ".join(options)
    query = re.search(r"--query-gpu[= ](\S+)", line)
    if not query:
        if line not in ("", "-L", "--list-gpus"):  # with no option, programs look only at its status
            device.needs_a_card(f"`{_PROGRAM} {line}`")()
        return [f"GPU 0: {figure('name')} (UUID: {card.uuid(0)})"]
    fields = [(name, *field(name)) for name in query[1].split(",")]
    heading = ", ".join(f"{name} [{unit}]" if unit else name for name, _, unit in fields)
    row = ", ".join(
        f"{value} {unit}" if unit and "nounits" not in line else str(value) for _, value, unit in fields
    )
    return [row] if "noheader" in line else [heading, row]
