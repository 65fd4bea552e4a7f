"""`tlpool cache ls` and `verify` on 10,000 kernels, whole process. `python -m bench cache`.

The cache is the sample sweep's entries, device binaries and notes, copied under new keys: 1.6 GB.
It is timed with its notes, and then without them, as stock TileLang would have left it.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import msgspec

from bench.measure import ROOT
from tlpool.cache import entries, notes
from tlpool.cache.store import Cache

KERNELS = 10_000


def cache(folder: Path, runs: int, kernels: int = KERNELS) -> None:
    sample, root = folder / "cache-sample", folder / "cache-large"
    _timed("warm", ROOT / "configs" / "sample.toml", "--cache-dir", sample)
    try:
        _multiply(sample, root, kernels)
        for writer in ("tlpool", "stock TileLang"):
            os.sync()  # or the disk is still busy with making it
            print(f"as {writer} writes it")
            for _ in range(runs):
                listing, printed = _timed("cache", "ls", "--cache-dir", root)
                if len(printed) != kernels + 3:  # with a heading, a blank line and the totals
                    raise RuntimeError(f"ls printed {len(printed):,} lines")
                verifying, (verdict,) = _timed("cache", "verify", "--cache-dir", root)
                print(f"  ls: {listing:.2f} s; verify: {verifying:.2f} s. {verdict}")
            shutil.rmtree(root / notes.FOLDER, ignore_errors=True)
    finally:
        shutil.rmtree(root, ignore_errors=True)


def _multiply(sample: Path, root: Path, count: int) -> None:
    built = entries.read_all(sample)
    binaries = [entry for entry in built if entries.is_binary(entry.path)]
    known = [(note, entries.read(sample, note.request.entry)) for note in notes.read_all(Cache([sample]))]
    (root / notes.FOLDER).mkdir(parents=True)
    for number in range(count):
        key = hashlib.sha256(b"%d" % number).hexdigest()
        note, kernel = known[number % len(known)]
        for entry in (kernel, binaries[number % len(binaries)]):
            copy = (root / entry.path).with_name(key)
            copy.mkdir(parents=True)
            for name, data in entry.files.items():
                (copy / name).write_bytes(data)
        request = msgspec.structs.replace(note.request, key=key, entry=str(Path(kernel.path).with_name(key)))
        data = msgspec.msgpack.encode(msgspec.structs.replace(note, request=request))
        (root / notes.FOLDER / key).write_bytes(data)


def _timed(*words: object) -> tuple[float, list[str]]:
    start = time.monotonic()
    command = [sys.executable, "-m", "tlpool", *map(str, words)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return time.monotonic() - start, done.stdout.splitlines()
