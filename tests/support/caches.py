"""Small caches in TileLang's layouts, made with no compile, and the cache commands run in this process."""

import contextlib
import hashlib
import io
import json
import os
import struct
import time
from pathlib import Path

import msgspec
import pytest
import typer

from tlpool.cache import notes
from tlpool.cache.store import Cache
from tlpool.cli.cache import app
from tlpool.core import recording
from tlpool.core.messages import Entry

SAMPLES = Path(__file__).parents[1] / "samples"
RECORDING = SAMPLES / "v1.tlrec"
RECORDED = [kernel.request for kernel in recording.read(RECORDING)]
NEW, OLD = "0.1.16/linux-x86_64", "0.1.12/linux-x86_64"
DAY = 86400
_COMMAND = typer.main.get_command(app)


def key(name):
    return name if len(name) == 64 else hashlib.sha256(name.encode()).hexdigest()


def elf(text):
    return b"\x7fELF".ljust(64, b"\0") + text.encode()


def cubin(name):
    return elf(f"{name} Cuda compilation tools, release 13.0, V13.0.88\0 -arch sm_90a -m 64")


def _fingerprint(data):
    return {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}


def _files(name, old):
    library = elf("\0GLIBC_2.14\0") + struct.pack("<Q", len(cubin(name))) + cubin(name)
    return {
        "device_kernel.cu": f'extern "C" __global__ void k{name[:8]}_kernel(float* x);'.encode(),
        "host_kernel.cu": b"host",
        "executable.so": library,
        **({"params.pkl": b"not a pickle, and never loaded."} if old else {"params.json": b"{}"}),
    }


def kernel(name, old=False, files=None):
    files = files or _files(name, old)
    listed = {file: _fingerprint(data) for file, data in files.items()}
    manifest = {} if old else {"manifest.json": json.dumps({"version": 1, "files": listed}).encode()}
    return Entry(f"{OLD if old else NEW}/kernels/{key(name)}", {**files, **manifest})


def binary(name, old=False):
    if old:
        return Entry(f"0.1.12/cuda-binaries/{key(name + '.')}.cubin", {"kernel.cubin": cubin(name)})
    metadata = json.dumps({"format": "tilelang.cuda-binary-cache.v1", **_fingerprint(cubin(name))}).encode()
    files = {"kernel.cubin": cubin(name), "metadata.json": metadata}
    return Entry(f"0.1.16/cuda-binaries/{key(name + '.')}", files)


def tuned(name, old=False, marked=False):
    """The tuning result whose winner is the kernel of this name."""
    files = {**_files(name, old), "best_config.json": b"{}", "latency.json": b"{}", "function.pkl": b"f."}
    if marked:
        files["tlpool.json"] = json.dumps({"version": 1, "model": "NVIDIA H100", "key": key(name)}).encode()
    return Entry(f"{OLD if old else NEW}/autotuner/{key(f'{name}{marked}')}", files)


def note(name, old=False, aliases=()):
    request = msgspec.structs.replace(
        RECORDED[0], key=key(name), entry=kernel(name, old).path, aliases=tuple(map(key, aliases))
    )
    data = msgspec.msgpack.encode(notes.Note(1, "H100", request))
    return Entry(f"tlpool/notes-v1/{key(name)}", {key(name): data})


def trial(name):
    file = f"{key(name + '!')}.json"
    data = json.dumps({"version": 1, "results": {key(name): {}}}).encode()
    return Entry(f"tlpool/trials-v1/{file}", {file: data})


def one_of_each():
    return [
        *(make("a") for make in (kernel, binary, tuned, note, trial)),
        *(make("b", old=True) for make in (kernel, binary, tuned)),
    ]


def fill(root, entries, days=0):
    root.mkdir(exist_ok=True)
    for entry in entries:
        if entry.path.startswith("tlpool/"):
            notes.put(Cache([root]), entry.path, *entry.files.values())
        else:
            Cache([root]).publish(entry)
        backdate(root / entry.path, days)
    return root


def backdate(path, days):
    os.utime(path, (time.time() - days * DAY,) * 2)


def tree(root):
    """Each file's bytes, and whether it may be run."""
    files = (file for file in root.rglob("*") if file.is_file())
    return {str(file.relative_to(root)): (file.read_bytes(), os.access(file, os.X_OK)) for file in files}


def contents(root):
    return {name: data for name, (data, _) in tree(root).items()}


def run(cache, *words, status=0):
    """Returns what it printed. Bad input raises SetupError."""
    with contextlib.redirect_stdout(io.StringIO()) as printed, pytest.raises(SystemExit) as exited:
        _COMMAND.main([*map(str, words), "--cache-dir", str(cache)])
    assert exited.value.code == status, printed.getvalue()
    return printed.getvalue()
