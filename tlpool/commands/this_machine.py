"""Why a recorded program would ask for other kernels on this machine than it did then."""

import re
from collections.abc import Iterator, Sequence

from tlpool.adapter import environment
from tlpool.core import gpus, recorded_gpus
from tlpool.core.recording import RecordedKernel

_TARGET, _BACKEND = "TILELANG_DEFAULT_TARGET", "TILELANG_EXECUTION_BACKEND"
# Those that change a key, with what they mean when unset. The rest are in the build context.
_DEFAULTS = {
    _BACKEND: "auto",
    "TILELANG_LAYOUT_COST_MODEL": "",
    "TILELANG_EMIT_LINE_DIRECTIVES": "",
    "TILELANG_KERNEL_CACHE_USE_LIB_STAMP": "0",
}
_SWITCHES = {"true": "1", "yes": "1", "on": "1", "false": "0", "no": "0", "off": "0"}
_ELSEWHERE = "To check for another machine, name its GPU with -g."


def variables(kernel: RecordedKernel) -> dict[str, str]:
    """TileLang's settings as the program would have them here: its own, on top of this machine's."""
    now = environment.build_settings()
    if kernel.set_by_program is None:  # not recorded, so whatever is not set here may be the program's
        return kernel.env | now
    kept = {name: value for name, value in now.items() if name not in kernel.set_by_program}
    return kept | {name: kernel.env[name] for name in kernel.set_by_program if name in kernel.env}


def other_variables(kernel: RecordedKernel) -> Iterator[str]:
    here = variables(kernel)
    for name, default in _DEFAULTS.items():
        now, then = (_plain(env.get(name, default)) for env in (here, kernel.env))
        if now != then and not (name == _BACKEND and _same_backend(now, then, kernel)):
            shown = (repr(env[name]) if name in env else "unset" for env in (here, kernel.env))
            yield "{}: {} here, {} in the recording".format(name, *shown)


def other_gpu(kernels: Sequence[RecordedKernel]) -> str | None:
    """None if the recording has kernels for TileLang's target here, or if nothing says what that is."""
    recorded = ", ".join(dict.fromkeys(kernel.gpu.name for kernel in kernels))
    if arch := _default_arch(kernels[0]):
        if all(kernel.request.arch != arch for kernel in kernels):
            return f"The recording is for {recorded}, and {_TARGET} here is for {arch}. {_ELSEWHERE}"
    elif (card := gpus.local_card()) and any(kernel.gpu.kind != "c" for kernel in kernels):
        own = gpus.find(card)
        if not any(_is_for(kernel.gpu, card, own) for kernel in kernels):
            return f"The recording is for {recorded}, and this machine's GPU is {card}. {_ELSEWHERE}"
    return None


def other_types(kernels: Sequence[RecordedKernel]) -> list[str]:
    """Of a recording with several GPU types, one of them this machine's: those that are not."""
    held = {kernel.gpu.name: kernel.gpu for kernel in kernels if kernel.gpu.kind != "c"}
    if len(held) < 2 or sum(gpu.name != gpu.arch for gpu in held.values()) == 1:
        return []  # the program of one card may also fix other targets
    card = gpus.local_card()
    ours = [gpu for gpu in held.values() if card and _is_for(gpu, card, gpus.find(card))]
    if arch := _default_arch(kernels[0]):
        ours = [gpu for gpu in ours if gpu.arch == arch] or [gpu for gpu in held.values() if gpu.arch == arch]
    return [
        name
        for name, gpu in held.items()
        if ours and not any(gpu == own or recorded_gpus.runs_on(gpu, own) for own in ours)
    ]


def _default_arch(kernel: RecordedKernel) -> str | None:
    named = re.search(r'sm_\d+[af]?|gfx[0-9a-f]+|^c$|"c"', _plain(variables(kernel).get(_TARGET, "auto")))
    return named[0].strip('"') if named else None


def _is_for(recorded: gpus.Profile, card: str, own: gpus.Profile | None) -> bool:
    if recorded.name == recorded.arch:  # the recording's card had no profile
        return own is None or own.arch == recorded.arch
    return card == recorded.properties.get("name") or (own is not None and own.name == recorded.name)


def _same_backend(now: str, then: str, kernel: RecordedKernel) -> bool:
    automatic = "cython" if kernel.request.kind == "c" else "tvm_ffi"
    return now.replace("auto", automatic) == then.replace("auto", automatic)


def _plain(value: str) -> str:
    return _SWITCHES.get(text := value.strip().lower(), text)
