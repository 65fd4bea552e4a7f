"""Loading native code that links to CUDA's driver, on a machine that has none.

The loader says what it lacks: first the library, then one function after another. Each gets a stub,
whose functions report that there is no device.
"""

import ctypes
import os
import re
import subprocess
import tempfile
from _ctypes import dlopen  # ctypes itself is answered for the driver
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from typing import Any

_DRIVER = "libcuda.so.1"
_NO_DEVICE = 100
_stubbed: set[str] = set()


def install() -> None:
    ExtensionFileLoader.create_module = with_stubs(ExtensionFileLoader.create_module)  # type: ignore[method-assign]
    vars(ctypes)["_dlopen"] = with_stubs(vars(ctypes)["_dlopen"])


def with_stubs(load: Callable[..., Any]) -> Callable[..., Any]:
    def load_again(*args: Any, **kwargs: Any) -> Any:
        while True:
            try:
                return load(*args, **kwargs)
            except (ImportError, OSError, RuntimeError) as error:
                lacking = re.search(rf"({_DRIVER}): cannot open|undefined symbol: (cu[A-Z]\w+)", str(error))
                if not lacking or not _stub(lacking[1] or lacking[2]):
                    raise

    return load_again


def _stub(name: str) -> bool:
    """False if it cannot help."""
    if name in _stubbed:
        return False
    _stubbed.add(name)
    source, flags = f"int {name}(void) {{ return {_NO_DEVICE}; }}", []
    if name == _DRIVER:
        source, flags = "", [f"-Wl,-soname,{_DRIVER}"]
    with tempfile.TemporaryDirectory(prefix="tlpool-") as folder:
        path = os.path.join(folder, "stub.so")
        compiler = ["g++", "-x", "c", "-", "-shared", "-fPIC", "-nostdlib", *flags, "-o", path]
        try:
            subprocess.run(compiler, input=source, text=True, capture_output=True, check=True)
            dlopen(path, os.RTLD_GLOBAL)
        except (OSError, subprocess.CalledProcessError):
            return False
    return True
