"""The build context: what changes a kernel's binary and not its key.

An entry holds its context in a file that TileLang ignores. Most kernels have a plain one, and no such file.
"""

import contextlib
import hashlib
import json

import msgspec

FORMAT_VERSION = 1
FILE = "tlpool-context.json"
UNKNOWN = ""  # in place of a digest


class BuildContext(msgspec.Struct, frozen=True, omit_defaults=True):
    headers: dict[str, str] = {}  # the user's, with their digests
    callbacks: dict[str, str] = {}  # likewise
    variables: dict[str, str] = {}  # those that a compiler reads
    nvcc: str | None = None  # its version, where the key lacks it

    @property
    def is_plain(self) -> bool:
        return not (self.headers or self.callbacks or self.variables)

    def encode(self) -> bytes:
        return json.dumps({"version": FORMAT_VERSION, **msgspec.to_builtins(self)}, sort_keys=True).encode()

    def digest(self) -> str:
        return hashlib.sha256(self.encode()).hexdigest()

    def differences(self, built: "BuildContext") -> list[str]:
        """Why a binary from `built` may not be what a compile in this context gives.

        A header or an nvcc that is absent here is no difference: such a machine only loads kernels.
        """
        found = [
            f"header {path}: it has changed since the entry was built"
            if path in built.headers
            else f"header {path}: the entry has no record of it"
            for path, digest in self.headers.items()
            if built.headers.get(path) != digest
        ]
        for name in {**self.callbacks, **built.callbacks}:
            if name not in self.callbacks:
                found.append(f"callback {name}: the entry was built with it, and it is not registered")
            elif name not in built.callbacks:
                found.append(f"callback {name}: the entry has no record of it")
            elif self.callbacks[name] not in (UNKNOWN, built.callbacks[name]):
                found.append(f"callback {name}: it has changed since the entry was built")
        for name in {**self.variables, **built.variables}:
            ours, theirs = (
                repr(c.variables[name]) if name in c.variables else "unset" for c in (self, built)
            )
            if ours != theirs:
                found.append(f"{name}: {ours} here, {theirs} for the entry")
        if self.nvcc and built.nvcc and self.nvcc != built.nvcc:
            found.append(f"nvcc: {self.nvcc} here, {built.nvcc} for the entry")
        return found


def decode(data: bytes) -> BuildContext:
    """One that cannot be read differs from every other, so its entry is built again."""
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        if (document := json.loads(data))["version"] == FORMAT_VERSION:
            return msgspec.convert(document, BuildContext)
        if document["version"] > FORMAT_VERSION:
            return BuildContext(variables={FILE: f"format {document['version']} needs a newer tlpool"})
    return BuildContext(variables={FILE: "not readable"})
