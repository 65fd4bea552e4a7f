"""Which of a recording's GPU types are meant by those that the user names."""

from collections.abc import Sequence
from pathlib import Path

from tlpool.core import gpus
from tlpool.core.gpus import Profile
from tlpool.errors import SetupError


def chosen_types(path: Path, recorded: Sequence[Profile], wanted: Sequence[Profile]) -> dict[str, Profile]:
    """The profile to build with, by recorded name. Today's wins, since its labels may have changed."""

    def same(then: Profile, now: Profile) -> bool:
        if then.name == then.arch and now.name == f"{then.arch}a":  # `-g sm_90` means sm_90a
            return True
        return then.arch == now.arch and (then.name == now.name or then.arch in (then.name, now.name))

    held = {profile.name: profile for profile in recorded}
    for profile in wanted:
        if not any(same(then, profile) for then in held.values()):
            raise SetupError(
                f"{path} was recorded for {', '.join(held)}, not {profile.name}. "
                "Leave the GPU out, or record the program again for that type."
            )
    types = {}
    for name, then in held.items():
        if chosen := next((profile for profile in wanted if same(then, profile)), None):
            types[name] = chosen
        elif not wanted or then.kind == "c" or any(runs_on(then, profile) for profile in wanted):
            types[name] = now if (now := gpus.find(name)) and now.arch == then.arch else then
    return types


def runs_on(recorded: Profile, card: Profile) -> bool:
    """A kernel that fixes its own target is filed under that architecture, yet the card needs it."""
    bare = recorded.name == recorded.arch and recorded.kind == card.kind == "cuda"
    return bare and gpus.capability(recorded.arch)[0] == gpus.capability(card.arch)[0]
