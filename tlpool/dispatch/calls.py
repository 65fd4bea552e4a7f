"""Turning a job into what a worker is sent: where its code is, and its arguments as bytes."""

import importlib.util
import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from types import ModuleType

from msgspec import structs

from tlpool.adapter import callbacks, context, environment
from tlpool.adapter.user_code import module_state, pickling
from tlpool.cache.remote import settings
from tlpool.core import user_files
from tlpool.core.gpus import Profile, resolve
from tlpool.core.messages import Call, Code, Global, JobEnvironment, Origin
from tlpool.core.recording import Recorded, RecordedKernel
from tlpool.errors import SetupError, nearest
from tlpool.jobs import Job

MAX_CALL_BYTES = 64 << 20

Snapshots = dict[tuple[tuple[str, ...], frozenset[str]], user_files.Snapshot]


class Packer:
    """Packs the jobs of one submission, all under the files and settings of that moment.

    `snapshots` is given on a cluster, and kept by the pool so that unchanged files are not read again.
    `started_with` is the environment that the pool started with, and `cache_dir` the program's cache.
    """

    def __init__(
        self,
        profile: Profile,
        snapshots: Snapshots | None = None,
        started_with: Mapping[str, str] = os.environ,
        cache_dir: str | None = None,
    ) -> None:
        then, now = environment.portable(started_with), environment.portable(os.environ)
        if snapshots is not None:  # a node has credentials of its own
            then, now = settings.without_credentials(then), settings.without_credentials(now)
        env = {name: value for name, value in now.items() if then.get(name) != value}
        env |= environment.forwarded() | ({environment.CACHE_DIR: cache_dir} if cache_dir else {})
        unset = sorted(then.keys() - now.keys())
        self._environment = JobEnvironment(profile, env, tuple(unset), context.working_folder())
        self._variables = now
        self._states: dict[int, tuple[object, tuple[Global, ...]]] = {}
        self._own_path = user_files.own_path()
        self._snapshots = snapshots
        self._checked: set[object] = set()
        self._origins: dict[tuple[str | None, str], Origin] = {}
        self._headers: dict[tuple[tuple[str, str], ...], Code | None] = {}

    def pack(self, job: Job) -> tuple[Call, Code | None]:
        if isinstance(job.kernel, Recorded):  # built under the recorded settings, and with only its headers
            then = environment.as_recorded(job.kernel.kernel.env, self._environment.env)
            code = self._headers_of(job.kernel.kernel, then)
            origin = Origin(None, None, (), code.digest if code else None)
            return Call(structs.replace(self._environment, env=then), origin, ()), code
        by_name, origin = self._by_name(job)
        try:
            pickled = pickling.dumps(by_name)
        except Exception as error:
            raise SetupError(f"{job} cannot be sent to a worker: {error}") from error
        if sum(map(len, pickled.parts)) > MAX_CALL_BYTES:
            raise SetupError(
                f"{job} is over the limit of {MAX_CALL_BYTES >> 20} MiB once pickled. "
                "Describe tensors with tlpool.Tensor, and pass other large data as a file's name."
            )
        if self._snapshots is None:
            return Call(self._environment, origin, pickled.parts, self._state(job, origin)), None
        first = os.path.basename(origin.file) if origin.file else None
        names = pickled.modules | {name for name in (first, (origin.module or "").partition(".")[0]) if name}
        key = (origin.path, frozenset(names | self._flag_names(job)))
        if key not in self._checked and not (key in self._snapshots and self._snapshots[key].is_current()):
            self._snapshots[key] = user_files.snapshot(*key)
        self._checked.add(key)
        shipped = self._snapshots[key].code
        # A node has an environment of its own, so it is sent the variables that the user's code names.
        named = self._snapshots[key].mentioned | user_files.mentions(pickled.parts[0])
        env = {
            name: value for name, value in self._variables.items() if name in named
        } | self._environment.env
        return Call(
            structs.replace(self._environment, env=env),
            structs.replace(origin, code=shipped.digest),
            pickled.parts,
            self._state(job, origin),
        ), shipped

    def _headers_of(self, kernel: RecordedKernel, env: Mapping[str, str]) -> Code | None:
        """All of them if the worker may lack one, since they include each other by relative paths."""
        if not kernel.request.context.headers:
            return None
        built = context.recorded(kernel, env)
        if (key := tuple(built.headers.items())) not in self._headers:
            is_at_hand = self._snapshots is None and all(map(os.path.isfile, built.headers))
            files = {} if is_at_hand else context.recorded_headers(kernel, built)
            self._headers[key] = user_files.as_code(files) if files else None
        return self._headers[key]

    def _state(self, job: Job, origin: Origin) -> tuple[Global, ...]:
        kernel = job.kernel
        if isinstance(kernel, Job):
            state = self._state(kernel, origin)
        else:
            if id(kernel) not in self._states:
                found = _if_imported(kernel, origin) if isinstance(kernel, str) else kernel
                self._states[id(kernel)] = kernel, module_state.of([found], adopt=found is kernel)
            state = self._states[id(kernel)][1]
        return state + module_state.of([*job.args, *job.kwargs.values()], adopt=True)

    def _by_name(self, job: Job) -> tuple[Job, Origin]:
        """The job with its kernel named, where it can be, so that many jobs share one import."""
        if isinstance(job.kernel, Job):
            inner, origin = self._by_name(job.kernel)
            return replace(job, kernel=inner), origin
        if isinstance(job.kernel, str):
            return job, self._origin(job.kernel.rpartition(":")[0], job._base)
        if registered := callbacks.registered():
            raise SetupError(
                f"This process has registered {registered[0]}, which would not be in effect in a worker. "
                "Register it in the kernel's module, and name the kernel as 'module:attribute'."
            )
        if home := pickling.home_of(job.kernel):
            module, name = home
            return replace(job, kernel=f"{module.__name__}:{name}"), self._origin(
                _source_of(module), job._base
            )
        return job, self._origin(None, job._base)

    def _origin(self, source: str | None, base: str) -> Origin:
        if (source, base) not in self._origins:
            module, file = source, None
            roots: list[str] = []
            spellings: set[str] = set()
            if source and source.lower().endswith(".py"):
                folder, name = os.path.split(os.path.join(base, os.path.expanduser(source)))
                typed = os.path.join((os.path.realpath if ".." in folder else os.path.abspath)(folder), name)
                module, (root, *_) = _module_of(typed)
                file = os.path.join(_as_imported(root), os.path.relpath(typed, root))
                roots = [_as_imported(root), os.path.dirname(file)]
                spellings = {typed, os.path.realpath(typed)} - {file}
            elif source:
                if not all(part.isidentifier() for part in source.split(".")):
                    raise SetupError(f"{source!r} is neither a module's name nor a .py file.")
                roots = [*_roots_of(source.partition(".")[0]), _as_imported(base)]
            path = tuple(dict.fromkeys(roots + self._own_path))
            self._origins[source, base] = Origin(module, file, path, linked=min(spellings, default=None))
        return self._origins[source, base]

    @staticmethod
    def _flag_names(job: Job) -> set[str]:
        flags = [job.compile_flags] if isinstance(job.compile_flags, str) else job.compile_flags or ()
        return {part for flag in flags for part in flag.removeprefix("-I").split(os.sep)}


def check_files(jobs: Iterable[Job]) -> None:
    """Refuse a missing kernel file before any work starts."""
    packer = Packer(resolve("cpu"))
    for job in jobs:
        packer.pack(job)


def _if_imported(name: str, origin: Origin) -> object:
    """The caller's own copy of a named kernel, if it has one."""
    module = sys.modules.get(origin.module or "")
    if module is None or origin.file not in (None, getattr(module, "__file__", None)):
        return None
    return vars(module).get(name.rpartition(":")[2].partition(".")[0])


def _as_imported(root: str) -> str:
    """A path can be in a key. Python resolves the links in a script's folder, and not those in PYTHONPATH."""
    real = os.path.realpath(root)
    return next((path for path in map(os.path.abspath, sys.path) if os.path.realpath(path) == real), real)


def _source_of(module: ModuleType) -> str:
    file = module.__file__ or ""
    is_loose_file = not module.__package__ and file.endswith(".py") and not user_files.is_installed(file)
    return file if is_loose_file else module.__name__


def _module_of(file: str) -> tuple[str, list[str]]:
    """The name to import a file by, which is dotted inside a package, and the folders to put on the path."""
    folder, name = os.path.split(file)
    if not os.path.isfile(file):
        siblings = os.listdir(folder) if os.path.isdir(folder) else []
        hint = nearest(name, (sibling for sibling in siblings if sibling.endswith(".py")))
        raise SetupError(f"The kernel file {file} does not exist.{hint}")
    root, parts = folder, [name[:-3].replace(".", "_")]
    while parts[0].isidentifier() and os.path.isfile(os.path.join(root, "__init__.py")):
        root, package = os.path.split(root)
        parts.insert(0, package)
    if not all(part.isidentifier() for part in parts) or parts[-1] != name[:-3]:
        return parts[-1], [folder]
    return ".".join(parts).removesuffix(".__init__"), [root, folder]


def _roots_of(package: str) -> list[str]:
    """Where the caller finds a package of its own. An editable install need not be on sys.path."""
    try:
        spec = importlib.util.find_spec(package)  # for a top-level name, this imports nothing
    except (ImportError, ValueError):
        return []
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    return [
        os.path.dirname(place)
        for place in places
        if os.path.isabs(place) and not user_files.is_installed(place)
    ]
