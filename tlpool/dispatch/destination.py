"""Whether a program will look for its kernels in the cache that they are built into."""

import os
from dataclasses import dataclass
from pathlib import Path

from tlpool.adapter import environment
from tlpool.cache.store import roots_from
from tlpool.errors import log


@dataclass(frozen=True)
class Destination:
    roots: tuple[Path, ...]
    is_named: bool  # by the caller, who may mean to move the kernels later
    projects: str | None = None  # the cache in pyproject.toml, which stands for a variable that is not set

    def variable(self) -> str | None:
        """TILELANG_CACHE_DIR as the user's code is to see it."""
        if self.is_named:
            return os.pathsep.join(map(str, self.roots))
        now = environment.setting(environment.CACHE_DIR) or self.projects
        if self.roots[0] not in roots_from(now):
            log.warning(
                f"{environment.CACHE_DIR} has changed since the pool started, "
                f"and the pool still builds into {self.roots[0]}."
            )
        return now

    def objection(self, moved_to: str | None) -> str | None:
        """Given where the program's own code points TileLang's cache, if it does."""
        if moved_to is None or os.path.realpath(self.roots[0]) in map(os.path.realpath, roots_from(moved_to)):
            return None
        return (
            f"The program's code moves TileLang's cache to {moved_to}, so it will not look in "
            f"{self.roots[0]}. Give that folder as --cache-dir, or as the Pool's cache_dir."
        )
