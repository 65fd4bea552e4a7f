"""Every name of TileLang's and TVM's that tlpool patches, or uses though it is no part of their public API.

`get` and `patch` take the end of a path in the table, such as "KernelCache.cached".
"""

import contextlib
import enum
import functools
import inspect
import os
import pkgutil
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from tlpool.adapter.releases import known
from tlpool.errors import SetupError, log


class Need(enum.Enum):
    """What follows if TileLang lacks a name that it should have."""

    ALWAYS = "tlpool refuses to start"
    ON_USE = "what uses the name fails"
    OPTIONAL = "tlpool does without"


class Name(NamedTuple):
    path: str  # module:attribute
    signature: str | None = None  # a function's parameters. "..." stands for more, which are passed on
    need: Need = Need.ON_USE
    first: str | None = None  # the releases that have it, if not all
    last: str | None = None
    of_objects: bool = False  # it is on objects that this class or module makes, and not on itself

    @property
    def attribute(self) -> str:
        return re.split("[:.]", self.path)[-1]

    @property
    def owner(self) -> Any:
        return pkgutil.resolve_name(self.path.removesuffix(self.attribute).rstrip("."))


_ALWAYS, _OPTIONAL = Need.ALWAYS, Need.OPTIONAL
_CACHE = "tilelang.cache.kernel_cache:KernelCache"
_TUNER = "tilelang.autotuner.tuner"
_EAGER = "tilelang.language.eager"
_ADAPTER = "tilelang.jit.adapter"
_DRIVER = "tilelang.carver.arch.driver"
_KEYED = "self func out_idx execution_backend args target target_host pass_configs compile_flags"
_TARGETED = "func out_idx args target target_host execution_backend verbose pass_configs compile_flags"
_LOADED = "self func host_kernel_source device_kernel_source kernel_lib_path kernel_params ..."

TABLE = (
    # Keys and entries.
    Name(f"{_CACHE}.cached", "self func out_idx args ...", _ALWAYS),
    Name(f"{_CACHE}._generate_key", f"{_KEYED} ...", _ALWAYS),
    Name(f"{_CACHE}._publish_kernel_to_disk", "self key kernel verbose", _OPTIONAL, first="0.1.16"),
    Name(f"{_CACHE}._write_manifest", "self cache_path", _OPTIONAL, first="0.1.14"),
    Name(f"{_CACHE}.load_published_entry", "self key cache_path func out_idx ...", first="0.1.16"),
    Name(f"{_CACHE}._build_kernel", _LOADED),
    Name(f"{_ADAPTER}.base:CachedTextSource", "text path"),
    Name("tilelang.engine.param:load_kernel_params", "text", first="0.1.15"),
    Name("tilelang.cache:cached", _TARGETED, _ALWAYS),
    Name("tilelang.layout:Layout.__tvm_ffi_type_info__"),
    # Settings and callbacks.
    Name("tilelang.env:EnvVar._forced_value", None, _ALWAYS),
    Name("tilelang.env:Environment.TILELANG_TMP_DIR", None, _OPTIONAL, last="0.1.13"),
    Name("tilelang.env:Environment.get_pass_diff_mode", "self", _OPTIONAL),
    Name("tilelang.env:Environment.get_lower_trace_mode", "self", _OPTIONAL, first="0.1.13"),
    Name("tilelang.env:TILELANG_HIP_SAVE_TEMP_FILES", None, _OPTIONAL),
    Name("tilelang.utils.pass_diff_hook:install_pass_diff_hook", ""),
    Name("tilelang.tools.lower_trace:enable", "...", first="0.1.13"),
    Name("tvm_ffi.core:_register_global_func", "name pyfunc override", _OPTIONAL),
    # Jit functions.
    Name("tilelang.jit:cached", _TARGETED),
    *(
        Name(f"{module}:par_compile", "funcs num_workers ...", _OPTIONAL)
        for module in ("tilelang", "tilelang.jit")
    ),
    Name("tilelang.jit:_par_compile_process", "funcs ...", _OPTIONAL, first="0.1.16"),
    Name("tilelang.jit:JITImpl.__call__", "self args kwargs", _ALWAYS),
    Name("tilelang.jit:JITImpl.__post_init__", "self", _OPTIONAL),
    Name("tilelang.jit:JITImpl._kernel_cache", of_objects=True),
    Name("tilelang.jit:JITImpl._call_form_cache", of_objects=True),
    Name("tilelang.jit:JITKernel.__init__", "self func from_database ..."),
    Name("tilelang.jit:JITKernel.__new__"),
    Name("tilelang.jit:JITKernel._resource_usage", None, _OPTIONAL, of_objects=True),
    Name(f"{_EAGER}.builder:JITFunc.get_tir", "self args kwargs"),
    Name(f"{_EAGER}.builder:JITFunc._is_lazy_style", "self args kwargs"),
    Name(f"{_EAGER}.builder:JITFunc.p1_cache", of_objects=True),
    Name("tilelang.engine.lower:extrac_params", "func"),
    # The autotuner.
    Name(f"{_TUNER}:AutoTuner.run", "self ...", _ALWAYS),
    Name(f"{_TUNER}:AutoTuneImpl.compile", "self args kwargs", _ALWAYS),
    Name(f"{_TUNER}:AutoTuner.generate_cache_key", "self parameters extra_parameters"),
    Name(f"{_TUNER}:AutoTuner._kernel_parameters"),
    Name(f"{_TUNER}:AutoTuner._ensure_jit_functions", "self"),
    Name(
        f"{_TUNER}:AutoTuner._prepare_compile_execution",
        "self config_args grouped_compile_active compile_func ...",
        _OPTIONAL,
    ),
    Name(f"{_TUNER}:AutoTuner._resolve_num_compile_workers", "self", _OPTIONAL),
    Name(f"{_TUNER}:AutoTuner._load_result_from_disk", "self key", _OPTIONAL),
    Name(f"{_TUNER}:compile_grouped_unit_tvm_ffi", "unit_items compile_args elaborate_func"),
    Name(f"{_TUNER}:_init_logger_handlers", "", _OPTIONAL),
    Name(f"{_TUNER}:_PASS_CONFIGS_KEY", first="0.1.13"),
    Name("tilelang.profiler.torch_bench:_flush_cache", "cache", _OPTIONAL, first="0.1.16"),
    Name("tilelang.profiler.bench:_do_bench_impl", "fn quantiles ...", _OPTIONAL),
    # Questions about the device.
    Name("tilelang.backend.target:auto_detect_target", "", _ALWAYS),
    Name("tilelang.backend.target:determine_target", "target return_object", _ALWAYS),
    Name(f"{_DRIVER}:get_device_attribute", "attr device_id"),
    Name(f"{_DRIVER}.cuda_driver:get_device_attribute", "attr device_id"),
    Name(f"{_DRIVER}.cuda_driver:get_cuda_device_properties", "device_id"),
    Name(f"{_ADAPTER}.base:BaseKernelAdapter.get_current_device_functor", "...", _OPTIONAL),
    Name("tilelang.utils.device:IS_CUDA", None, _OPTIONAL),
    Name("tilelang.profiler.bench:IS_CUDA", None, _OPTIONAL),
    Name("tvm.runtime:Device._GetDeviceAttr", "self device_type device_id attr_id"),
    # Other libraries' kernels.
    *(
        Name(f"tvm_ffi{part}:load_module", "path ...", _OPTIONAL)
        for part in ("", ".module", ".cpp.extension")
    ),
    # Compilers.
    Name("tilelang.contrib.nvcc:subprocess", None, _OPTIONAL),
    Name("tilelang.contrib.nvcc:get_nvcc_compiler", ""),
    Name("tilelang.contrib.hipcc:subprocess", None, _OPTIONAL),
    Name("tilelang.contrib.nvrtc:nvrtc"),
    Name("tvm.contrib.cc:subprocess"),
    Name(f"{_ADAPTER}.libgen:subprocess", None, _OPTIONAL),
    Name(f"{_ADAPTER}.libgen:LibraryGenerator.load_lib", "self ..."),
    Name(f"{_ADAPTER}.cython.adapter:CythonKernelAdapter.__init__", "self ..."),
    Name(f"{_ADAPTER}.nvrtc:NVRTCKernelAdapter.__init__", "self ..."),
    Name(f"{_ADAPTER}.nvrtc:NVRTCLibraryGenerator.load_lib", "self ..."),
    Name(f"{_ADAPTER}.cutedsl.libgen:subprocess", None, _OPTIONAL),
    Name(f"{_ADAPTER}.cutedsl.wrapper:_generate_cubin_if_needed", "...", of_objects=True),
    Name(f"{_ADAPTER}.cutedsl.wrapper:_check_dynamic_smem", "...", first="0.1.16", of_objects=True),
    Name(f"{_ADAPTER}.cutedsl.wrapper:_cubin_path", of_objects=True),
    # The rewriter of kernel functions, for `ast_cache`.
    Name(f"{_EAGER}.utils:get_ast", "func"),
    Name(f"{_EAGER}.utils:get_func_nonlocals", "func"),
    Name(f"{_EAGER}.utils:get_compiled_object", "source name filename globals"),
    Name(f"{_EAGER}.ast:mutate", "func"),
    Name(f"{_EAGER}.builder:mutate", "func"),
    Name(f"{_EAGER}.ast:_macro_template", "code filename nonlocal_names", first="0.1.16"),
    Name(f"{_EAGER}.ast:IRGenerator", "gen source extra_type_hints"),
    Name(f"{_EAGER}.ast:DSLMutator", "nonlocals globals filename"),
    Name(f"{_EAGER}.ast:DSLMutator._try_eval", "self node"),
    Name(f"{_EAGER}.ast:DSLMutator._parse_arg_annot", "self stmt arg_names"),
    Name("tilelang.language.kernel:is_kernel_launch_factory", "obj", first="0.1.15"),
)


def get(name: str, on: Any = None) -> Any:
    """The name's value, or with `on` that object's. None if this TileLang need not have it, and does not."""
    return next((getattr(owner, row.attribute) for row, owner in _places(name, on)), None)


def patch(name: str, new: Any, on: Any = None) -> contextlib.ExitStack:
    """Replace a name wherever the table has it, or on one object: for good, or for a `with` block.

    For a function, `new` is called with TileLang's own function, and then the arguments.
    """
    undo = contextlib.ExitStack()
    for row, owner in list(_places(name, on)):
        before, value = inspect.getattr_static(owner, row.attribute), new
        if row.signature is not None:
            value = _hooked(getattr(owner, row.attribute), new)
        setattr(owner, row.attribute, staticmethod(value) if isinstance(before, staticmethod) else value)
        undo.callback(setattr, owner, row.attribute, before)
    return undo


def require() -> None:
    """Import TileLang, and refuse one that tlpool cannot work with at all."""
    import tilelang  # noqa: F401

    for row in TABLE:
        if row.need is Need.ALWAYS:
            _owner_of(row, None)


def admit(version: str, cache_dir: str | None) -> None:
    """In a caller, which must not import TileLang: refuse what can be told already."""
    if os.pathsep in (cache_dir or "") and known.is_between(version, last="0.1.15"):
        raise SetupError(
            f"TILELANG_CACHE_DIR is a list of folders, which TileLang {version} cannot read. Name one."
        )
    if not known.release(version):
        _enter_plain_mode(version)


@functools.cache
def _enter_plain_mode(version: str) -> None:
    folder = known.package_folder()
    for row in TABLE:
        if folder and row.need is Need.ALWAYS:
            part, word = re.split("[:.]", row.path)[1], re.compile(rf"\b{row.attribute}\b".encode())
            files = [*folder.glob(f"{part}.py"), *folder.glob(f"{part}/**/*.py")]
            if not any(word.search(file.read_bytes()) for file in files):
                raise _lacking(row, version)
    log.warning(known.plain_notice(version))


@functools.cache
def rows(name: str) -> tuple[Name, ...]:
    found = tuple(row for row in TABLE if f".{row.path}".replace(":", ".").endswith(f".{name}"))
    if not found:
        raise LookupError(f"{name} is not in the table in {__file__}. Add it there.")
    return found


def _places(name: str, on: Any) -> Iterator[tuple[Name, Any]]:
    for row in rows(name):
        if known.is_between(_version(), row.first, row.last) and (owner := _owner_of(row, on)) is not None:
            yield row, owner


def _owner_of(row: Name, on: Any) -> Any:
    """Setting a hook that TileLang no longer calls would fail silently, so the name must be there."""
    with contextlib.suppress(ImportError, AttributeError):
        owner = row.owner if on is None else on
        value = getattr(owner, row.attribute)
        expected = set((row.signature or "").split()) - {"..."}
        if on is not None or not expected or expected <= _parameters(value):
            return owner
    if row.need is Need.OPTIONAL:
        return None
    raise _lacking(row, _version())


@functools.lru_cache(256)
def _parameters(function: Any) -> set[str]:
    with contextlib.suppress(TypeError, ValueError):
        return set(inspect.signature(function).parameters)
    return set()


def _hooked(stock: Any, hook: Any) -> Any:
    return functools.wraps(stock)(lambda *args, **kwargs: hook(stock, *args, **kwargs))


def _version() -> str:
    return str(getattr(sys.modules.get("tilelang"), "__version__", "0"))


def _lacking(row: Name, version: str) -> SetupError:
    name = row.path if row.signature is None else f"{row.path}({', '.join(row.signature.split())})"
    return SetupError(
        f"tlpool does not support TileLang {version}, which has no {name}. "
        f"Install a TileLang from {known.RELEASES[0]} to {known.RELEASES[-1]}, or a newer tlpool."
    )
