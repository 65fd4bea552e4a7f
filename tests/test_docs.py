"""The examples of README.md and docs/, taken from the pages and run in one folder with one cache."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support import commands, loopback, stock
from tlpool.sources import sweep

# Text that an example holds, and why it is never run here. Its flags or syntax are still checked.
NOT_RUN = {
    "vllm serve": "needs vLLM, a model and a GPU",
    "sglang.launch_server": "needs SGLang, a model and a GPU",
    "export TILELANG_CACHE_DIR=/opt": "belongs to those two",
    "python vllm_engine.py": "needs vLLM; bench/servers.py runs it",
    "ray job submit": "needs Ray's job server; test_deployed.py runs it",
    "docker build": "needs Docker",
    "pip install": "needs a package index; test_packaging.py installs the wheel",
    "scripts/test": "is this run",
    "pytest --tlpool": "needs a GPU; test_plugin.py runs it with none",
    "-m bench": "is a benchmark",
    "configs/tune.toml": "needs a GPU",
    "configs/tune-guided.toml": "needs a GPU",
    "trials = 40": "is that file, which test_guided.py reads",
    "pool.tune(": "needs a GPU",
    "--watch": "runs until Ctrl-C; test_watch.py runs it",
    "torchrun": "needs eight GPUs",
    "tune_my_kernel.py": "needs a GPU",
    "gpus --dump": "needs a GPU",
}
FIRST = ["README.md", "sweeps.md", "recordings.md"]  # the other pages use what these make

# The files that the examples take for granted. A sample kernel is elaborated, which checks the example's
# arguments, and then one tiny kernel is built in its place.
TINY = "from forms import lazy\n"
FILES = {
    "kernels.py": f"""{TINY}import samples
def small(real):
    return lambda *args, **kwargs: (real.get_tir(*args, **kwargs), lazy(1))[1]
gemm, rms_norm, attention = map(small, (samples.gemm, samples.rms_norm, samples.attention))
""",
    "mylib/norm.py": f"{TINY}def make_kernel(n, dtype): return lambda x: lazy(x.shape[0])",
    "model.py": f"""{stock.RARE_GC}import os; os.environ["TILELANG_DEFAULT_TARGET"] = "c"
{TINY}def warm_up(): lazy(2)
""",
    "serve.py": "import model; model.warm_up()",
    "benchmark.py": f"{stock.RARE_GC}{TINY}lazy(3)",
    "tests/test_model.py": f"{TINY}def test(): lazy(3)",
    "warmup.py": f"{stock.RARE_GC}{TINY}lazy(3)",
}


class Example(NamedTuple):
    page: str
    language: str
    text: str


def examples():
    pages = [stock.ROOT / "README.md", *sorted((stock.ROOT / "docs").glob("*.md"))]
    for page in sorted(pages, key=lambda page: [*FIRST, page.name].index(page.name)):
        for language, block in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S):
            if language == "sh":
                for line in block.replace("\\\n", " ").splitlines():
                    for command in re.sub(r"(^|\s)#.*", "", line).split("&&"):
                        if command.strip():
                            yield Example(page.name, language, command.strip())
            elif language not in ("text", ""):
                yield Example(page.name, language, block)


EXAMPLES = list(examples())


def is_excused(example):
    return any(text in example.text for text in NOT_RUN)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: f"{example.page} {example.text[:40]}")
def test_an_example_is_well_formed_and_of_a_kind_that_is_run_or_named(example, tmp_path):
    if example.language == "python":
        compile(example.text, example.page, "exec")
        assert not re.search(r"\bray\b|address=", example.text) or is_excused(example)
    elif example.language == "toml":
        (tmp_path / "sweep.toml").write_text(example.text)
        assert is_excused(example) or sweep.read(tmp_path / "sweep.toml").jobs()
    elif found := re.match(r"(?:\w+=\S+ )*(?:scripts/)?tlpool (.*?)( > \S+)?$", example.text):
        assert commands.parse(shlex.split(found[1]))
    else:
        assert is_excused(example)


def test_whatever_is_named_here_is_still_in_the_docs():
    assert [text for text in NOT_RUN if not any(text in e.text for e in EXAMPLES)] == []


def test_links_between_pages_lead_somewhere():
    for page in (stock.ROOT / "README.md", *(stock.ROOT / "docs").glob("*.md")):
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (name or page.name)
            assert target.exists(), (page.name, name)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            assert anchor in anchors, (page.name, name)


def lay_out(folder):
    shutil.copytree(stock.SAMPLES.parent, folder / "configs")
    shutil.copy(stock.SAMPLES, folder / "configs" / "samples.py")
    shutil.copy(stock.SAMPLES, folder / "samples.py")
    shutil.copy(stock.ROOT / "tlpool" / "core" / "profiles" / "h100.toml", folder / "card.toml")
    (folder / "mylib").mkdir()
    (folder / "tests").mkdir()
    for name, text in {**FILES, "configs/kernels.py": FILES["kernels.py"]}.items():
        (folder / name).write_text(text)
    (folder / "sweep.toml").write_text(next(e.text for e in EXAMPLES if "mylib.norm" in e.text))
    (folder / "bin").mkdir()  # scripts/tlpool would reinstall the environment under the running tests
    (folder / "bin" / "tlpool").write_text(f'#!/bin/sh\nexec {shlex.join(commands.TLPOOL)} "$@"')
    (folder / "bin" / "tlpool").chmod(0o755)
    (folder / "scripts").symlink_to("bin")


def shell_line(example, folder):
    if example.language == "sh":
        return example.text
    known = [f"import {name}\n" for name in ("tlpool", "model") if f"{name}." in example.text]
    (folder / "example.py").write_text("".join(known * ("import " not in example.text)) + example.text)
    return "tlpool record -g H100 -o cuda.tlrec -- " * ('"cuda"' in example.text) + "python example.py"


@pytest.mark.slow
def test_the_examples_run(tmp_path):
    lay_out(tmp_path)
    path = os.pathsep.join([str(tmp_path / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
    chosen = {example.text: example for example in EXAMPLES if not is_excused(example)}.values()

    server = {"TLPOOL_SERVER_DIR": tmp_path / "server", "TLPOOL_SERVER_IDLE_SECONDS": 5}

    def run(line):
        env = commands.environment(PATH=path, TILELANG_CACHE_DIR=tmp_path / "cache", **server)
        done = subprocess.run(line, shell=True, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"

    for number, example in enumerate(chosen):
        if example.language == "toml":
            (tmp_path / f"example{number}.toml").write_text(example.text)
    run("tlpool warm example*.toml")  # one pool for them all
    for example in chosen:
        if example.language != "toml" and "--address" not in example.text:
            run(shell_line(example, tmp_path))
    with loopback.cluster() as cluster:
        cluster.add()
        for example in chosen:
            if "--address" in example.text:  # `auto` could find a cluster that is not this one
                run(re.sub(r"--address[ =]\S+", f"--address {cluster.address}", example.text))
