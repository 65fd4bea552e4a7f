"""Which server a process may use: one that builds exactly as that process would.

A server's socket is named by all of this, so a client never meets one of another version.
"""

import functools
import hashlib
import importlib.util
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

from tlpool.adapter import environment, toolchain
from tlpool.adapter.releases import known
from tlpool.core.user_files import stamp
from tlpool.errors import SetupError
from tlpool.process import framing

# What Python, TileLang and the compilers read as they start. Any other variable goes with each job.
_READ_AT_START = re.compile(
    r"PATH|HOME|USER|TMPDIR|CC|CXX|CPATH|\w+_INCLUDE_PATH|(LIBRARY|COMPILER)_PATH|LANG|LC_ALL|CUDA_(HOME|PATH)"
    r"|PYTHON(HOME|NOUSERSITE|USERBASE|OPTIMIZE|DONTWRITEBYTECODE|PYCACHEPREFIX)"
    r"|(LD|TLPOOL|TILELANG|TL|TVM|ROCM|NVCC|CUTE_DSL|GCC|NIX)_\w+"
)
_OF_ONE_CLIENT = re.compile(
    r"TLPOOL_(LOG|SESSIONS|WORKER|SERVER_\w+|REMOTE\w*)|TILELANG_(CACHE_DIR|TMP_DIR|\w*DISABLE_CACHE|PRINT_ON_COMPILATION)"
)
# Of the rest that describe a process, those that a job's code may read. The server has none of them.
_FOR_JOBS = re.compile(
    r"PWD|HOSTNAME|(CUDA|HIP|PYTORCH|TORCHINDUCTOR|RAY)_(?!VISIBLE_DEVICES|NVML_BASED_CUDA_CHECK)\w+"
)
_PACKAGES = ("tlpool", "tilelang", "torch", "tvm_ffi")
_CODE = (".py", ".so", ".h", ".cuh", ".hpp", ".cc", ".toml")


class ServerIdentity(msgspec.Struct, frozen=True):
    python: str
    tilelang: str  # its folder
    nvcc: str | None
    address: str | None  # of the Ray cluster that builds
    env: dict[str, str]
    process: tuple[str, ...]  # what else decides which files it sees and how it makes them
    watched: tuple[str, ...]  # the files and folders that an upgrade changes
    installed: str  # their digest

    @property
    def socket_name(self) -> str:
        return f"{hashlib.sha256(framing.encode(self)).hexdigest()[:16]}.sock"


def current(address: str | None = None) -> ServerIdentity:
    if (tilelang := known.package_folder()) is None:
        raise SetupError("TileLang is not installed. Run `pip install tilelang`.")
    env = {
        name: value
        for name, value in sorted(os.environ.items())
        if (_READ_AT_START.fullmatch(name) or (address and name.startswith("RAY_")))
        and not (_OF_ONE_CLIENT.fullmatch(name) or name in environment.FORWARDED)
    }
    for name in ("TVM_LIBRARY_PATH", "TL_CUTLASS_PATH", "TL_COMPOSABLE_KERNEL_PATH", "TL_TEMPLATE_PATH"):
        if env.get(name, "").startswith(str(tilelang)):  # TileLang sets these as it is imported
            del env[name]
    path = _library_path()
    env["PYTHONPATH"] = os.pathsep.join(path)
    nvcc = str(found) if (found := toolchain.find_nvcc()) else None
    tools = filter(None, (_python(), nvcc, shutil.which(os.environ.get("CXX", "g++"))))
    watched = (*tools, str(tilelang), *_outside(tilelang, env), str(Path(__file__).parents[1]), *path)
    status = Path("/proc/self/status").read_text()
    process = (*re.findall(r"^(?:Umask|Gid|Groups):.*", status, re.M), os.readlink("/proc/self/ns/mnt"))
    return ServerIdentity(
        _python(), str(tilelang), nvcc, address, env, process, watched, _as_first_seen(watched)
    )


def job_variables() -> dict[str, str]:
    """What a pool's own workers would inherit, and neither the server nor a job has otherwise."""
    return {name: value for name, value in os.environ.items() if _FOR_JOBS.fullmatch(name)}


def digest(watched: Sequence[str]) -> str:
    return hashlib.sha256(ascii([sorted(_stamps(path)) for path in watched]).encode()).hexdigest()


# A process keeps the code that it has imported, whatever is installed later.
_as_first_seen = functools.cache(digest)


@functools.cache
def _python() -> str:
    """By one name, though an environment has `python`, `python3` and more."""
    usual = os.path.join(os.path.dirname(sys.executable), "python3")
    return usual if os.path.realpath(usual) == os.path.realpath(sys.executable) else sys.executable


def _outside(tilelang: Path, env: Mapping[str, str]) -> list[str]:
    """TileLang's libraries and templates, if not in its package. A final slash has every file watched."""
    folders = [f"{env['TL_TEMPLATE_PATH']}/tl_templates/"] if "TL_TEMPLATE_PATH" in env else []
    if not (tilelang / "3rdparty").exists():  # by this TileLang knows that it runs from a checkout
        folders += [f"{tilelang.parent}/{part}/" for part in ("build/lib", "src/tl_templates")]
    return folders


def _stamps(path: str) -> Iterator[tuple[str, object]]:
    if not os.path.isdir(path):
        yield path, stamp(path)
    elif not (path.endswith(os.sep) or os.path.exists(f"{path}/__init__.py")):
        yield from ((name, 0) for name in _distributions(path))
    else:
        for folder, folders, files in os.walk(path):
            folders[:] = [name for name in folders if name not in ("3rdparty", "__pycache__")]
            yield from ((name, stamp(f"{folder}/{name}")) for name in files if name.endswith(_CODE))


@functools.cache
def _library_path() -> tuple[str, ...]:
    """The part of sys.path that holds libraries. The user's own folders go with each job."""
    specs = filter(None, map(importlib.util.find_spec, _PACKAGES))
    homes = [os.path.abspath(f"{spec.origin}/../..") for spec in specs if spec.origin]
    given = [os.path.abspath(part) for part in os.environ.get("PYTHONPATH", "").split(os.pathsep) if part]
    path = [os.path.abspath(folder) for folder in sys.path]
    chosen = [
        folder
        for folder in path
        if folder in homes or folder.endswith("-packages") or (folder in given and _distributions(folder))
    ]
    # A checkout of tlpool goes first: it may be on no path, and another may be installed.
    return tuple(dict.fromkeys(chosen if _distributions(homes[0]) else [homes[0], *chosen]))


def _distributions(folder: str) -> list[str]:
    return [file.name for file in Path(folder).glob("*.dist-info")]
