"""GPU types: the shipped profiles, and what a name given by a user means."""

import functools
import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from tlpool.core.toml_files import read_toml
from tlpool.errors import SetupError, log, nearest

FORMAT_VERSION = 1
_warn_once = functools.cache(log.warning)
_ARCH = re.compile(r"sm_\d{2,3}[af]?|gfx[0-9a-f]{3,4}|cpu")
_BESIDE_ARM = ("GH200", "GB200", "GB10")  # these are made in one piece with their CPU
# Run in a process of its own: after cuInit, a fork cannot use the GPU.
_LIST_IN_CUDAS_ORDER = """
import ctypes, uuid
driver, device, name = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
number = 0
driver.cuInit(0)
while not (driver.cuDeviceGet(ctypes.byref(device), number) or driver.cuDeviceGetUuid(name, device)):
    print(f"GPU-{uuid.UUID(bytes=name.raw)}")
    number += 1
"""


class Profile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What one GPU model answers when asked. A figure that is absent is never guessed."""

    version: int
    name: str
    arch: str
    aliases: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()  # values of Ray's accelerator-type label
    source: str = ""
    properties: dict[str, int | str] = {}  # by the names of torch.cuda.get_device_properties
    attributes: dict[str, int] = {}  # what only the CUDA runtime tells

    @property
    def kind(self) -> str:
        """TileLang's name for the target kind."""
        return "cuda" if self.arch.startswith("sm_") else "c" if self.arch == "cpu" else "hip"

    def to_toml(self) -> str:
        top = msgspec.structs.asdict(self)
        tables = {
            "": top,
            "\n[properties]\n": top.pop("properties"),
            "\n[attributes]\n": top.pop("attributes"),
        }
        return "".join(
            heading + "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())
            for heading, table in tables.items()
        )


class LocalCard(NamedTuple):
    number: str
    uuid: str
    name: str
    capability: str


def capability(arch: str) -> tuple[int, int]:
    return divmod(int(arch.removeprefix("sm_").rstrip("af")), 10)


@functools.cache
def shipped() -> tuple[Profile, ...]:
    files = Path(__file__).with_name("profiles").glob("*.toml")
    return tuple(sorted(map(_read, files), key=lambda profile: profile.name))


def find(name: str) -> Profile | None:
    """The shipped profile that a name, an alias or a card's own name stands for."""
    for profile in shipped():
        spellings = (profile.name, *profile.aliases, str(profile.properties.get("name", profile.name)))
        if _plain(name) in map(_plain, spellings):
            return profile
    return None


def resolve(name: str | os.PathLike[str], base: Path = Path()) -> Profile:
    """The GPU type for a name, a bare architecture, or a profile file relative to `base`."""
    text = os.fspath(name).strip()
    if text.lower().endswith(".toml"):
        return _read(base / os.path.expanduser(text))
    if profile := find(text):
        if profile.name in _BESIDE_ARM and platform.machine() != "aarch64":
            _warn_once(
                f"A {profile.name} has an Arm CPU, and the CPU architecture is in TileLang's key. "
                f"It will miss what this {platform.machine()} machine builds: build on an aarch64 one."
            )
        return profile
    if _ARCH.fullmatch(typed := text.lower()):
        profile = _any_card_of(typed)
        if profile.arch != typed and not os.environ.get("TILELANG_DEFAULT_TARGET"):
            _warn_once(
                f"{typed} is taken as {profile.arch}, which TileLang picks on such a card. "
                f"If the program asks for plain {typed} in TILELANG_DEFAULT_TARGET, set that here too."
            )
        return profile
    hint = nearest(text, (p.name for p in shipped()))
    if "," in text:
        hint = ' Give each type by itself: -g H100 -g A100, or ["H100", "A100"].'
    raise SetupError(f"Unknown GPU {text!r}.{hint} {_choices()}")


def exact(arch: str) -> Profile:
    """The bare type of the architecture that a kernel was compiled for: here sm_90 is not sm_90a."""
    if not _ARCH.fullmatch(arch):
        raise SetupError(f"Unknown architecture {arch!r}; expected the like of sm_90a or gfx942.")
    if arch == "cpu":
        return resolve(arch)
    properties: dict[str, int | str] = {"gcnArchName": arch}
    if arch.startswith("sm_"):
        major, minor = capability(arch)
        properties = {"major": major, "minor": minor, "warp_size": 32}
    return Profile(FORMAT_VERSION, arch, arch, properties=properties)


def ray_labels(card: str) -> tuple[str, ...]:
    """The accelerator types that Ray may give a node with the card of this name."""
    words = card.replace("/", " ").split()
    if words[:1] == ["AMD"]:  # Ray goes by the PCI id, and has added the form factor to some models' names
        return "-".join(words), "-".join([*words, "OAM"])
    # After the brand: any words in capitals, up to the model number and without what follows that.
    model = re.match(r"\w+\s+((?:[A-Z]+\s+)*[A-Z]*\d[A-Z\d]*)", card)
    label = model[1] if model and len(model[1]) > 1 else card.removeprefix("NVIDIA ")
    return (label.strip().replace(" ", "-"),)


def distinct(profiles: Sequence[Profile]) -> list[Profile]:
    return [profile for index, profile in enumerate(profiles) if profile not in profiles[:index]]


def named_in(target: str) -> list[str]:
    """The architectures in one of TileLang's targets. There are none in `auto` or `cuda`."""
    if re.search(r'^(c|llvm)$|"kind"\s*:\s*"(c|llvm)"', target.strip()):
        return ["cpu"]
    return re.findall(r"sm_\d+[af]?|gfx[0-9a-f]+", target)


def default(target: str | None = None) -> Profile:
    """The type that a program here builds for. As in TileLang, TILELANG_DEFAULT_TARGET outranks the card."""
    named = named_in(target or os.environ.get("TILELANG_DEFAULT_TARGET", ""))
    if named == ["cpu"]:
        return resolve("cpu")
    card = local_card()
    profile = find(card) if card else None
    if profile and (not named or any(runs(profile, arch) for arch in named)):
        return profile  # it answers more than a bare architecture, and the workers get the variable too
    if named:
        return _any_card_of(named[0])
    if card:
        raise SetupError(
            f"This machine's GPU, {card}, has no profile. "
            "Write one with `tlpool gpus --dump > card.toml`, and give that file as the GPU."
        )
    lack = "this machine has no GPU"
    if local_cards():
        lack = f"CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES')!r} names no whole GPU here"
    raise SetupError(
        f"No GPU type was given, and {lack}. "
        f"Name one with -g, or as `gpus` in the sweep file, the Pool or pyproject.toml. {_choices()}"
    )


def local_card() -> str | None:
    """The name of the NVIDIA GPU that a program started here would use. This process leaves CUDA alone."""
    cards = visible(local_cards(), os.environ.get("CUDA_VISIBLE_DEVICES"))
    return cards[0].name if cards else None


def local_cards() -> list[LocalCard]:
    """All of this machine's NVIDIA GPUs, under CUDA's numbers wherever those matter."""
    rows = _lines_from("nvidia-smi", "--query-gpu=index,uuid,name,compute_cap", "--format=csv,noheader")
    cards = [LocalCard(*row.split(", ")) for row in rows if row.count(", ") == 3]
    if len({card.name for card in cards}) > 1:
        # nvidia-smi counts along the bus, and CUDA by default from the fastest model down.
        order = _lines_from(sys.executable, "-I", "-c", _LIST_IN_CUDAS_ORDER)
        if sorted(order) == sorted(card.uuid for card in cards):
            cards.sort(key=lambda card: order.index(card.uuid))
            return [card._replace(number=str(number)) for number, card in enumerate(cards)]
    return cards


def visible(cards: list[LocalCard], setting: str | None) -> list[LocalCard]:
    """As CUDA reads CUDA_VISIBLE_DEVICES: the list ends at the first name that is no card's."""
    if setting is None:
        return cards
    chosen: list[LocalCard] = []
    for name in map(str.strip, setting.split(",")):
        named = [card for card in cards if name == card.number or (name[4:] and card.uuid.startswith(name))]
        if len(named) != 1 or named[0] in chosen:
            break
        chosen += named
    return chosen


def _lines_from(*command: str) -> list[str]:
    """What a program prints when it sees every GPU, or nothing if it fails."""
    env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    try:
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return done.stdout.splitlines()


def runs(card: Profile, arch: str) -> bool:
    if card.kind != "cuda" or not arch.startswith("sm_"):
        return card.arch == arch
    built, own = capability(arch), capability(card.arch)
    return built == own or (built[0] == own[0] and built < own and not arch.endswith("a"))


def _any_card_of(arch: str) -> Profile:
    """From 9.0 on, TileLang adds `a` to the capability of the card that it finds."""
    plain = re.fullmatch(r"sm_\d+", arch) and capability(arch) >= (9, 0)
    return exact(f"{arch}a" if plain else arch)


def _choices() -> str:
    names = ", ".join(profile.name for profile in shipped())
    return f"Choose from {names}; or give an architecture such as sm_90a, or a profile file."


def _plain(name: str) -> str:
    return re.sub(r"nvidia|amd|geforce|instinct|[\s_-]", "", name.lower())


def _read(path: Path) -> Profile:
    table = read_toml(path)
    if table.get("version", FORMAT_VERSION) != FORMAT_VERSION:
        raise SetupError(f"{path}: profile format {table['version']!r} needs a newer tlpool.")
    try:
        profile = msgspec.convert(table, Profile)
    except msgspec.ValidationError as error:
        raise SetupError(f"{path}: not a GPU profile: {error}.") from None
    if not _ARCH.fullmatch(profile.arch):
        raise SetupError(f"{path}: arch is {profile.arch!r}; expected the like of sm_90a, gfx942 or cpu.")
    return profile
