"""Random set-ups, in which tlpool's verdicts are held against stock TileLang.

`python -m tests.support.setups SEED DRAWS FOLDER` writes what it saw to seen.json. The draws of a run
share a pool, a cache and TileLang's variables. Each is warmed, edited, checked, and warmed again.
"""

import importlib
import json
import os
import random
import shutil
import struct
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

import tlpool

# Imports TileLang once, and runs each program in a fork that has asked for nothing yet.
STOCK = """
import json, os, runpy, sys, tilelang
sys.modules["tlpool"] = None
tilelang.set_log_level("ERROR")
for line in sys.stdin:
    program, marker, env = json.loads(line)
    if not (pid := os.fork()):
        def compiled(*_):
            open(marker, "w").close()
            os._exit(0)
        tilelang.JITKernel._compile_and_create_adapter = compiled
        os.dup2(2, 1)
        os.environ.clear()
        os.environ.update(env)
        sys.path.insert(0, os.path.dirname(os.path.realpath(program)))
        runpy.run_path(program)
        os._exit(0)
    print(os.waitpid(pid, 0)[1], flush=True)
"""
MODULE = """
import dataclasses, multiprocessing, os, threading
from concurrent.futures import ThreadPoolExecutor
import tilelang, tilelang.language as T

WIDTH = 8
FLAGS = {flags}
{at_import}
@dataclasses.dataclass(frozen=True)
class Shape:
    n: int

def size(given):
    given = given.n if isinstance(given, Shape) else given.shape[0] if hasattr(given, "shape") else given
    return given[0] if isinstance(given, tuple) else given

def program(given, other=None, dtype="float32", unroll=1):
    n, extra = size(given), WIDTH + int(os.environ.get("EXTRA_{number}", "0"))
    m = 4 if other is None else other
    @T.prim_func
    def main(x: T.Tensor((n,), "float32"), y: T.Tensor((m,), dtype), z: T.Tensor((extra, unroll), "int32")):
        with T.Kernel(1, threads=1):
            {assertion}
            x[0] = {value} + {constant}
    return main

@tilelang.jit(compile_flags=FLAGS)
def lazy(given, other=None, dtype="float32", unroll=1):
    return program(given, other, dtype, unroll)

def factory():
    return lazy

@tilelang.autotune(configs=[dict(unroll=1), dict(unroll=2)])
@tilelang.jit(compile_flags=FLAGS)
def tuned(given, other=None, dtype="float32", unroll=1):
    return program(given, other, dtype, unroll)

def compiled(*args, **kwargs):
    return tilelang.compile(program(*args, **kwargs), compile_flags=FLAGS)

def forking(*args, **kwargs):
    lazy(*args, **kwargs)
    child = multiprocessing.get_context("fork").Process(target=lazy, args=args, kwargs=dict(kwargs, unroll=2))
    child.start()
    child.join()

def threaded(*args, **kwargs):
    threading.Thread(target=lazy, args=args, kwargs=kwargs).start()

def pooled(*args, **kwargs):
    THREADS.submit(lazy, *args, **kwargs).result()

def swallowing(*args, **kwargs):
    try:
        for unroll in (1, 2):
            lazy(*args, **kwargs, unroll=unroll).get_kernel_source()
    except Exception:
        pass
"""
APP = """
import os, threading, torch, tilelang.language as T
import {module} as k
k.WIDTH = {width}
n = T.dynamic("n")
args, kwargs = {arguments}
{call}
for thread in threading.enumerate():
    if thread.name.startswith("Thread-"):
        thread.join()
"""
FORMS = ["lazy", "lazy", "factory", "tuned", "compiled", "forking", "threaded", "pooled", "swallowing"]
# As Python, and as a sweep file has them.
ARGUMENTS = {
    "number": ("(16,), {}", "args = [16]"),
    "keyword": ("(), dict(given=16)", "kwargs = { given = 16 }"),
    "tuple": ("((16, 2),), {}", "args = [[16, 2]]"),
    "dtype": ("(16,), dict(dtype=T.int32)", 'args = [16]\nkwargs = { dtype = { dtype = "int32" } }'),
    "dataclass": ("(k.Shape(16),), {}", None),
    "symbolic": ("(n, n + 1), {}", None),
}
PATHS = ["plain", "spaces", "linked", "package", "not UTF-8"]
EDITS = ["none", "source", "header", "global", "variable", "entry removed", "entry cut"]
ENVIRONMENTS = [
    {},
    {"TILELANG_KERNEL_CACHE_USE_LIB_STAMP": "1"},
    {"NVCC_APPEND_FLAGS": "-DUNUSED=1"},
    {"TILELANG_EXECUTION_BACKEND": "auto", "LC_ALL": "C"},
]


@dataclass
class Draw:
    number: int
    gpu: str
    form: str
    argument: str
    path: str
    edit: str
    named: bool  # by its file, and not as an object
    asserts: bool  # which puts the file's path in the key
    header: str | None
    width: int = 8
    constant: int = 1
    scale: float = 1234.5

    @classmethod
    def of(cls, rng, number):
        draw = cls(
            number,
            rng.choice(["cpu", "cpu", "H100"]),
            *map(rng.choice, (FORMS, list(ARGUMENTS), PATHS, EDITS)),
            named=rng.random() < 0.6,
            asserts=rng.random() < 0.4,
            header=rng.choice([None, None, None, "direct", "nested"]),
        )
        draw.header = draw.header or ("nested" if draw.edit == "header" else None)
        draw.named = (draw.named or draw.edit == "source") and draw.edit != "global"
        if draw.edit == "source" and draw.argument == "dataclass":  # the caller would hold the old class
            draw.argument = "number"
        return draw

    @property
    def module(self):
        return f"package{self.number}.kernels" if self.path == "package" else f"kernels{self.number}"

    @property
    def folder(self):
        name = "my é project" if self.path == "spaces" else "project"
        return Path(f"{name}{self.number}").absolute()

    @property
    def typed(self):
        # Only a link is not UTF-8, since TileLang itself refuses a kernel from such a folder.
        link = {"linked": "link", "not UTF-8": os.fsdecode(b"caf\xe9")}.get(self.path)
        return Path(f"{link}{self.number}").absolute() if link else self.folder

    @property
    def file(self):
        return self.module.replace(".", "/") + ".py"

    def write(self):
        (self.folder / self.file).parent.mkdir(parents=True, exist_ok=True)
        if self.path == "package":
            (self.folder / self.file).with_name("__init__.py").touch()
        if not self.typed.exists():
            self.typed.symlink_to(self.folder)
        include = Path(f"include{self.number}").absolute()
        include.mkdir(exist_ok=True)
        place = 'extern "C" ' if self.gpu == "cpu" else "__device__ "
        (include / "scale.h").write_text(
            f"{place}inline float scale(float x) {{ return x * {self.scale}f; }}"
        )
        (include / "outer.h").write_text('#include "scale.h"\n')
        flags = {
            None: None,
            "direct": [f"-include{include}/scale.h"],
            "nested": [f"-include{include}/outer.h"],
        }
        text = MODULE.format(
            number=self.number,
            flags=flags[self.header] and [flags[self.header][0].replace("-include", "-include ")],
            at_import="THREADS = ThreadPoolExecutor(1)\nTHREADS.submit(int).result()"
            * (self.form == "pooled"),
            assertion="T.device_assert(x[0] > 0)" * (self.asserts and self.gpu != "cpu"),
            value='T.call_extern("float32", "scale", x[0])' if self.header else "x[0]",
            constant=self.number * 10 + self.constant,
        )
        if not (self.folder / self.file).exists() or (self.folder / self.file).read_text() != text:
            (self.folder / self.file).write_text(text)
        call = {
            "factory": "k.factory()(*args, **kwargs)",
            "tuned": "[k.tuned.jit_impl(*args, **kwargs, unroll=unroll) for unroll in (1, 2)]",
        }.get(self.form, f"k.{self.form}(*args, **kwargs)")
        arguments = ARGUMENTS[self.argument][0]
        app = APP.format(module=self.module, width=self.width, arguments=arguments, call=call)
        (self.folder / "app.py").write_text(app)

    def imported(self):
        if str(self.folder) not in sys.path:
            sys.path.append(str(self.folder))
        return importlib.import_module(self.module)

    def job(self):
        import tilelang.language as T

        names = {"T": T, "n": T.dynamic("n"), "k": self.imported() if self.argument == "dataclass" else None}
        args, kwargs = eval(ARGUMENTS[self.argument][0], names)
        kernel = (
            f"{self.typed / self.file}:{self.form}" if self.named else getattr(self.imported(), self.form)
        )
        return tlpool.Job(tlpool.Job(kernel) if self.form == "factory" else kernel, args, kwargs)

    def sweep(self):
        """None if no sweep file can say the same."""
        if (arguments := ARGUMENTS[self.argument][1]) is None or self.edit == "global":
            return None
        factory = "factory = {}" * (self.form == "factory")
        table = f'gpus = ["{self.gpu}"]\n[[kernel]]\nname = "{self.file}:{self.form}"\n{arguments}\n{factory}'
        (self.folder / "sweep.toml").write_text(table)
        return self.typed / "sweep.toml"

    def apply_edit(self, result):
        entry = result.artifacts[-1].path
        if self.edit == "source":
            self.constant += 1
        elif self.edit == "header":
            self.scale = 6789.5
        elif self.edit == "global":
            self.width = self.imported().WIDTH = 9
        elif self.edit == "variable":
            os.environ[f"EXTRA_{self.number}"] = "2"
        elif self.edit == "entry removed":
            shutil.rmtree(entry)
        elif self.edit == "entry cut":
            library = next(entry.glob("*.so"))
            library.write_bytes(library.read_bytes()[:100])
        self.write()

    def has_right_code(self, result):
        libraries = [file for artifact in result.artifacts for file in artifact.path.glob("*.so")]
        return not self.header or all(struct.pack("f", self.scale) in file.read_bytes() for file in libraries)


class Stock:
    def __init__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": open("stock.log", "w")}  # noqa: SIM115
        self._process = subprocess.Popen([sys.executable, "-B", "-c", STOCK], text=True, bufsize=1, **pipes)

    def hits(self, draw):
        """Whether the draw's program ends well and compiles nothing."""
        marker = Path(f"compiled{draw.number}").absolute()
        marker.unlink(missing_ok=True)
        target = "c" if draw.gpu == "cpu" else '{"kind": "cuda", "arch": "sm_90a"}'
        env = {**os.environ, "TILELANG_DEFAULT_TARGET": target}
        print(json.dumps([str(draw.typed / "app.py"), str(marker), env]), file=self._process.stdin)
        return int(self._process.stdout.readline()) == 0 and not marker.exists()


def check(draws):
    """The statuses that `tlpool check` gives each draw's kernels."""
    sweeps = [sweep for draw in draws if (sweep := draw.sweep())]
    if not sweeps:
        return {}
    command = [sys.executable, "-m", "tlpool", "check", *sweeps, "--report", "check.json"]
    done = subprocess.run(command, capture_output=True)
    assert done.returncode in (0, 1), done.stderr
    rows = json.loads(Path("check.json").read_text())["results"]
    return {d.number: [r["status"] for r in rows if r["kernel"].startswith(f"{d.file}:")] for d in draws}


def run(seed, count):
    rng = random.Random(seed)
    env = ENVIRONMENTS[seed // 2 % len(ENVIRONMENTS)]
    os.environ.update(env, TILELANG_CACHE_DIR=os.path.abspath("cache"))
    draws = [Draw.of(rng, number) for number in range(count)]
    seen = [{"env": env, **asdict(draw)} for draw in draws]
    stock = Stock()

    def warm(name):
        futures = [pool.submit(draw.job(), draw.gpu) for draw in draws]
        results = [future.result() for future in futures]
        for draw, result, row in zip(draws, results, seen, strict=True):
            row[name] = {"status": result.status, "error": result.error, "stock hits": stock.hits(draw)}
            row[name]["right code"] = result.ok and draw.has_right_code(result)
        return results

    with tlpool.Pool(["cpu", "H100"]) as pool:
        for draw in draws:
            draw.write()
        first = warm("first")
        for draw, result in zip(draws, first, strict=True):
            if result.artifacts and all(artifact.ok for artifact in result.artifacts):
                draw.apply_edit(result)
        checked = check(draws)
        for draw, result, row in zip(draws, first, seen, strict=True):
            right = result.ok and draw.has_right_code(result)
            row["edited"] = {"check": checked.get(draw.number), "right code": right}
            # TileLang 0.1.12 removes an entry that it cannot load, which `warm` should find for itself.
            row["edited"]["stock hits"] = draw.edit != "entry cut" and stock.hits(draw)
        warm("second")
    return seen


if __name__ == "__main__":
    sys.dont_write_bytecode = True
    os.chdir(sys.argv[3])
    Path("seen.json").write_text(json.dumps(run(int(sys.argv[1]), int(sys.argv[2]))))
