"""GPU types: the shipped profiles, and what a name given by a user means."""

import functools
import json
import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

import msgspec

from tlpool.errors import SetupError, nearest
from tlpool.textfiles import read_toml

FORMAT_VERSION = 1
_ARCH = re.compile(r"sm_\d{2,3}[af]?|gfx[0-9a-f]{3,4}|cpu")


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
        return profile
    if _ARCH.fullmatch(text.lower()):
        return _bare(text.lower())
    hint = nearest(text, (p.name for p in shipped()))
    if "," in text:
        hint = ' Give each type by itself: -g H100 -g A100, or ["H100", "A100"].'
    raise SetupError(f"Unknown GPU {text!r}.{hint} {_choices()}")


def distinct(profiles: Sequence[Profile]) -> list[Profile]:
    return [profile for index, profile in enumerate(profiles) if profile not in profiles[:index]]


def default(target: str | None = None) -> Profile:
    """This machine's GPU, else the one that `target` or TILELANG_DEFAULT_TARGET names."""
    if card := local_card():
        if profile := find(card):
            return profile
        raise SetupError(
            f"This machine's GPU, {card}, has no profile. "
            "Write one with `tlpool gpus --dump > card.toml`, and give that file as the GPU."
        )
    target = (target or os.environ.get("TILELANG_DEFAULT_TARGET", "")).strip()
    if re.search(r'^(c|llvm)$|^{\s*"kind":\s*"(c|llvm)"', target):
        return resolve("cpu")
    if arch := re.search(r"sm_\d+[af]?|gfx[0-9a-f]+", target):
        return resolve(arch[0])
    raise SetupError(
        "No GPU type was given, and this machine has no GPU. "
        f"Name one with -g, or as `gpus` in the sweep file or the Pool. {_choices()}"
    )


def local_card() -> str | None:
    """The name of this machine's first NVIDIA GPU, found without touching CUDA."""
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    try:
        names = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return names.partition("\n")[0].strip() or None


def _choices() -> str:
    names = ", ".join(profile.name for profile in shipped())
    return f"Choose from {names}; or give an architecture such as sm_90a, or a profile file."


def _plain(name: str) -> str:
    return re.sub(r"nvidia|amd|geforce|instinct|[\s_-]", "", name.lower())


def _bare(arch: str) -> Profile:
    properties: dict[str, int | str] = {"gcnArchName": arch}
    if arch.startswith("sm_"):
        major, minor = capability(arch)
        properties = {"major": major, "minor": minor, "warp_size": 32}
    return Profile(FORMAT_VERSION, arch, arch, properties=properties)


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
