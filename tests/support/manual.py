"""The examples of README.md and docs/, and a shell to run them in."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from tests.support import commands, stock

PAGES = [stock.ROOT / "README.md", *sorted((stock.ROOT / "docs").glob("*.md"))]
WALKTHROUGHS = ["tutorial.md", "ci.md", "serving.md", "fleet.md"]  # each uses the files of those before it

# Text that an example holds, and why it is never run here. Its flags or syntax are still checked.
NOT_RUN = {
    "vllm serve": "needs vLLM, a model and a GPU",
    "sglang.launch_server": "needs SGLang, a model and a GPU",
    "python vllm_engine.py": "needs vLLM; bench/servers.py runs it",
    "ray job submit": "needs Ray's job server; test_deployed.py runs it",
    "docker build": "needs Docker",
    "initContainers": "needs Kubernetes",
    "runs-on:": "needs GitHub Actions",
    "pip install": "needs a package index; test_packaging.py installs the wheel",
    "pip wheel": "needs a package index; test_packaging.py builds the wheel",
    "scripts/test": "is this run",
    "mkdocs serve": "runs until Ctrl-C; test_docs.py builds the site",
    "scripts.reference": "writes to the checkout; test_docs.py compares its pages",
    "pytest --tlpool": "needs a GPU; test_plugin.py runs it with none",
    "-m bench": "is a benchmark",
    "tlpool tune my.toml": "needs a GPU",
    "tlpool tune gemm.toml": "needs a GPU",
    "trials = 40": "is too large to build whole",
    "pool.tune(": "needs a GPU",
    "--watch": "runs until Ctrl-C; test_watch.py runs it",
    "torchrun": "needs eight GPUs",
    "tune_my_kernel.py": "needs a GPU",
    "gpus --dump": "needs a GPU",
}


class Example(NamedTuple):
    page: str
    language: str
    text: str  # a block, or one command of a shell's block

    @property
    def file(self):
        """The name to save it under, if its first line gives one."""
        named = re.match(r"# (\S+\.(py|toml))\n", self.text)
        return named and named[1]

    @property
    def is_excused(self):
        return any(text in self.text for text in NOT_RUN)


def _examples():
    for page in PAGES:
        for language, block in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S):
            texts = block.replace("\\\n", " ").splitlines() if language == "sh" else [block]
            yield from (Example(page.name, language, text) for text in texts if text.strip())


EXAMPLES = list(_examples())


class Shell:
    """Runs one command after another in a folder. What a command exports stays for the next."""

    def __init__(self, folder, own_folder, **settings):
        self.folder = folder
        self._saved = own_folder / "variables"
        launcher = own_folder / "bin" / "tlpool"  # this checkout's, whatever is installed
        launcher.parent.mkdir(parents=True)
        launcher.write_text(f'#!/bin/sh\nexec {shlex.join(commands.TLPOOL)} "$@"')
        launcher.chmod(0o755)
        path = os.pathsep.join([str(launcher.parent), str(Path(sys.executable).parent), os.environ["PATH"]])
        self.env = commands.environment(
            PATH=path, TLPOOL_SERVER_DIR=own_folder / "server", TLPOOL_SERVER_IDLE_SECONDS=5, **settings
        )

    def run(self, line):
        """Gives the output. The status must be 0, or the one that the line's comment names."""
        script = f'{line}\nstatus=$?; env -0 > "$0"; exit $status'
        done = subprocess.run(
            ["bash", "-c", script, self._saved],
            cwd=self.folder,
            env=self.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        stated = re.search(r"# exits with (\d+)", line)
        assert done.returncode == (int(stated[1]) if stated else 0), f"{line}\n{done.stdout}"
        self.env = dict(pair.split("=", 1) for pair in self._saved.read_text().split("\0") if pair)
        return done.stdout
