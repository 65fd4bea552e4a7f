"""Small disks that may be filled: a tmpfs each, in the round's own mount namespace."""

import contextlib
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

UNSHARE = ("unshare", "--user", "--map-root-user", "--mount")


def can_mount(folder: Path) -> bool:
    command = [*UNSHARE, "mount", "-t", "tmpfs", "none", folder]
    return bool(shutil.which("unshare")) and not subprocess.run(command, capture_output=True).returncode


class Disk:
    def __init__(self, mount: Path, megabytes: int, real: bool) -> None:
        """Unless it is `real`, it is a plain folder, and `filler` is only a flag."""
        mount.mkdir()
        if real:
            subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "none", mount], check=True)
        self.real = real
        self.filler = mount / "filler"
        self.folder = mount / "files"
        self.folder.mkdir()

    @contextlib.contextmanager
    def full(self, slack: int) -> Iterator[None]:
        """Leaves `slack` bytes, so that some writes get half way."""
        try:
            with self.filler.open("wb") as filler:
                size = 0
                while self.real and (more := shutil.disk_usage(self.folder).free - slack) > 0:
                    with contextlib.suppress(OSError):  # others write meanwhile
                        os.posix_fallocate(filler.fileno(), size, more)
                        size += more
            yield
        finally:
            self.filler.unlink()
