"""Asks stock TileLang for each kernel in a JSON file, as on an H100, and fails if it would compile one."""

import json
import sys
from pathlib import Path

import tilelang


def refuse(kernel, func, *_):
    sys.exit(f"cache miss: {func.attrs['global_symbol']}")


tilelang.set_log_level("ERROR")
tilelang.env.TILELANG_DEFAULT_TARGET = {"kind": "cuda", "arch": "sm_90a"}
tilelang.JITKernel._compile_and_create_adapter = refuse
calls = json.loads(Path(sys.argv[1]).read_text())
loaded = [tilelang.compile(tilelang.tvm.ir.load_json(tir), **options) for tir, options in calls]
assert "tlpool" not in sys.modules
print(f"TileLang {tilelang.__version__} loaded {len(loaded)} kernels and compiled none")
