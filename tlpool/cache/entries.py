"""What makes a cache entry whole: a kernel's folder, a tuning result's, or a device binary's.

Entries are told apart by their shape. Tuning results and older entries have no index of hashes. An older
device binary is a lone file, which is read as an entry of that file and any sidecar.
"""

import hashlib
import json
import os
from pathlib import Path, PurePosixPath
from typing import Any

from tlpool.core import elf
from tlpool.core.messages import Entry

BINARIES = "cuda-binaries"
TUNED = "autotuner"
KNOWN_VERSIONS = ("0.1.12", "0.1.13", "0.1.14", "0.1.15", "0.1.16")
SIDECAR = ".sha256"  # 0.1.14 keeps a lone file's hash beside it, and does without one that is missing
_MANIFEST = "manifest.json"
_METADATA = "metadata.json"
_STEMS = ("device_kernel", "host_kernel", "params")  # CuTeDSL's sources end in .py, the others' in .cu
_INDEXED_PARAMS = "params.json"  # in place of a pickle, a release after the manifest came
_RESULT_FILES = ("best_config.json", "function.pkl", "latency.json")
_EXTRA_STEMS = ("resource_usage", "best_config", "function", "latency", "out_idx", "tlpool", "tlpool-context")


def is_binary(entry_path: str) -> bool:
    return _folder_name(entry_path).endswith("-binaries")  # each kind of device has a folder


def is_tuned(entry_path: str) -> bool:
    return _folder_name(entry_path) == TUNED


def has_known_layout(entry_path: str) -> bool:
    """Another version's whole entry could pass for a damaged one."""
    return release(entry_path) in KNOWN_VERSIONS


def release(entry_path: str) -> str:
    return entry_path.partition("/")[0].partition("_")[0]


def is_lone_file(entry_path: str) -> bool:
    return is_binary(entry_path) and "." in entry_path.rpartition("/")[2]


def read(root: Path, path: str) -> Entry:
    if is_lone_file(path):
        ends = ["", SIDECAR] if (root / (path + SIDECAR)).exists() else [""]
        name = f"kernel{PurePosixPath(path).suffix}"
        return Entry(path, {name + end: (root / (path + end)).read_bytes() for end in ends})
    folder = root / path
    with os.scandir(folder) as found:  # it knows what is a file without asking again
        names = [file.name for file in found if file.is_file(follow_symlinks=False) or os.path.isfile(file)]
    return Entry(path, {name: (folder / name).read_bytes() for name in names})


def read_all(root: Path) -> list[Entry]:
    folders = [*root.glob("*/*/kernels/*"), *root.glob(f"*/{BINARIES}/*")]
    return [read(root, folder.relative_to(root).as_posix()) for folder in folders if folder.suffix != SIDECAR]


def damage(entry: Entry) -> str | None:
    """Why TileLang would refuse this entry, or None if it is whole."""
    if _is_unindexed(entry):
        return _unindexed_damage(entry)
    index = _METADATA if is_binary(entry.path) else _MANIFEST
    if index not in entry.files:
        return f"{index} is missing"
    try:
        document = json.loads(entry.files[index])
        if index == _METADATA and document["format"] != _binary_format(entry.path):
            return f"{index} names an unknown format"
        listed = _listed(entry, document)
        for name, recorded in listed.items():
            if name not in entry.files:
                return f"{name} is missing"
            if _fingerprint(entry.files[name]) != {"sha256": recorded["sha256"], "size": recorded["size"]}:
                return f"{name} does not match its recorded size and hash"
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return f"{index} cannot be understood"
    if index == _MANIFEST:
        for stem in _STEMS:
            if not any(name.startswith(f"{stem}.") for name in listed):
                return f"{stem} is missing"
        if len(listed) <= len(_STEMS):
            return "the kernel's library is missing"
    for name in entry.files.keys() - listed.keys():  # CuTeDSL adds its cubin at the first launch
        data = entry.files[name]
        if name == "kernel.cubin" and elf.is_cut_short(data):
            return f"{name} is cut short"
    return None


def with_file(entry: Entry, name: str, data: bytes) -> Entry:
    """The entry with one file replaced, and its index written as TileLang would have."""
    if _is_unindexed(entry):
        sidecar = {name + SIDECAR: _hash(data)} if name + SIDECAR in entry.files else {}
        return Entry(entry.path, {**entry.files, name: data, **sidecar})
    index, ending = (_METADATA, "\n") if is_binary(entry.path) else (_MANIFEST, "")
    document = json.loads(entry.files[index])
    _listed(entry, document)[name].update(_fingerprint(data))
    text = json.dumps(document, indent=2, sort_keys=True) + ending
    return Entry(entry.path, {**entry.files, name: data, index: text.encode()})


def binary_name(entry: Entry) -> str:
    return min((name for name in entry.files if name.startswith("kernel.")), default="kernel.cubin")


def has_nvcc_in_key(entry: Entry) -> bool:
    return _MANIFEST in entry.files and release(entry.path) not in ("0.1.14", "0.1.15")


def _is_unindexed(entry: Entry) -> bool:
    if is_binary(entry.path):
        return is_lone_file(entry.path)
    lacks_index = entry.files.keys().isdisjoint((_MANIFEST, _INDEXED_PARAMS))
    return is_tuned(entry.path) or (lacks_index and release(entry.path) != "0.1.14")


def _unindexed_damage(entry: Entry) -> str | None:
    """With no hashes to go by, only a file that is missing or cut short can be told."""
    for name in _RESULT_FILES if is_tuned(entry.path) else ():
        if name not in entry.files:
            return f"{name} is missing"
    if not is_binary(entry.path):
        stems = {name.rsplit(".", 1)[0] for name in entry.files}
        for stem in _STEMS:
            if stem not in stems:
                return f"{stem} is missing"
        if not stems - {*_STEMS, *_EXTRA_STEMS}:
            return "the kernel's library is missing"
        if lost := _lost_half(entry):
            return f"{lost} is missing"
    for name, data in entry.files.items():
        if name.endswith((".so", ".cubin")):
            whole = elf.is_whole(data)
        elif name.endswith(".json"):
            whole = _is_json(data)
        else:
            whole = data.endswith(b".") if name.endswith(".pkl") else bool(data)  # a pickle ends so
        if not whole:
            return f"{name} is cut short"
        if name + SIDECAR in entry.files and entry.files[name + SIDECAR].strip() != _hash(data):
            return f"{name} does not match its recorded hash"
    return None


def _lost_half(entry: Entry) -> str | None:
    """NVRTC's library is two files, `kernel.py` and the cubin. CuTeDSL's is `kernel.py` and a launcher."""
    names = entry.files.keys()
    has_shared_object = any(name.endswith(".so") for name in names)
    if any(name.startswith("device_kernel.") and b"@cute.kernel" in entry.files[name] for name in names):
        return "kernel.py" if "kernel.py" not in names else None if has_shared_object else "the launcher"
    lacking = {"kernel.py", "kernel.cubin"} - names
    return lacking.pop() if len(lacking) == 1 and not has_shared_object else None


def _folder_name(entry_path: str) -> str:
    """Without pathlib, which would take a fifth of a large cache's verification."""
    return entry_path.rpartition("/")[0].rpartition("/")[2]


def _binary_format(entry_path: str) -> str:
    return f"tilelang.{_folder_name(entry_path).removesuffix('-binaries')}-binary-cache.v1"


def _is_json(data: bytes) -> bool:
    try:
        json.loads(data)
    except (ValueError, RecursionError):
        return False
    return True


def _listed(entry: Entry, index: Any) -> dict[str, Any]:
    return {binary_name(entry): index} if is_binary(entry.path) else index["files"]


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()


def _fingerprint(data: bytes) -> dict[str, Any]:
    return {"sha256": _hash(data).decode(), "size": len(data)}
