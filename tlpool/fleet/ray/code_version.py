"""Which tlpool a process runs. Messages have no version of their own, so only equal code may talk."""

from collections.abc import Callable

NOT_INSTALLED = "tlpool cannot be imported there. Install this version of it on every node"


def _make_probe() -> Callable[[object], tuple[str, str]]:
    # A nested function travels to a node by value, so one that has any other tlpool can still run it.
    def probe(_actor: object) -> tuple[str, str]:
        """The version with a hash of the source, since many states of that share one; and the folder."""
        import hashlib
        from pathlib import Path

        import tlpool

        folder, digest = Path(tlpool.__file__).parent, hashlib.sha256()
        # Profiles are left out: the caller sends its own.
        for file in sorted(file for file in folder.rglob("[!.]*") if file.suffix in (".py", ".cc", ".h")):
            digest.update(bytes(file.relative_to(folder)) + hashlib.sha256(file.read_bytes()).digest())
        return f"{tlpool.__version__} (code {digest.hexdigest()[:10]})", str(folder)

    return probe


probe = _make_probe()
OWN, _ = probe(None)  # now, since an upgrade may replace the files under a running caller


def difference(theirs: str, folder: str) -> str | None:
    """Given what `probe` returned on a node."""
    if theirs == OWN:
        return None
    return f"its tlpool in {folder} is {theirs}, not {OWN}. Install the caller's on every node"
