"""The manual: its site, its generated pages, its quoted messages, and its guides' examples."""

import ast
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import yaml

import tlpool
from scripts import chart, reference
from tests.support import commands, loopback, manual, stock
from tests.support.manual import EXAMPLES
from tlpool.sources import sweep

FIRST = ["README.md", "sweeps.md", "recordings.md"]  # the other pages use what these make

# The files that the examples take for granted. A sample kernel is elaborated, which checks the example's
# arguments, and then one tiny kernel is built in its place.
TINY = "from forms import lazy\n"
FILES = {
    "kernels.py": f"""{TINY}import samples
def small(real):
    return lambda *args, **kwargs: (real.get_tir(*args, **kwargs), lazy(1))[1]
gemm, rms_norm, attention = map(small, (samples.gemm, samples.rms_norm, samples.attention))
matmul = samples.matmul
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


@pytest.mark.parametrize(
    "example",
    [example for example in EXAMPLES if example.language != "text"],
    ids=lambda example: f"{example.page} {example.text[:40]}",
)
def test_an_example_is_well_formed_and_of_a_kind_that_is_run_or_named(example, tmp_path):
    if example.language == "python":
        compile(example.text, example.page, "exec")
        assert not re.search(r"\bray\b|address=", example.text) or example.is_excused
    elif example.language == "toml":
        (tmp_path / example.file).write_text(example.text)
        assert example.file == "pyproject.toml" or sweep.read(tmp_path / example.file).jobs()
    elif example.language == "yaml":
        assert yaml.safe_load(example.text)
        assert example.is_excused
    elif found := re.match(r"(?:\w+=\S+ )*(?:scripts/)?tlpool (.*?)( (2?>|\|\|) .*)?$", example.text):
        assert commands.parse(shlex.split(found[1], comments=True))
    else:
        assert example.is_excused or example.page in manual.WALKTHROUGHS


def test_whatever_is_excused_is_still_in_the_docs():
    assert [text for text in manual.NOT_RUN if not any(text in e.text for e in EXAMPLES)] == []


def test_the_site_builds_with_no_warning(tmp_path):
    build = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    done = subprocess.run(build, cwd=stock.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(f'id="{name.lower()}"' in (tmp_path / "api/index.html").read_text() for name in tlpool.__all__)


def test_the_generated_references_are_current():
    for path, text in reference.pages().items():
        assert path.read_text() == text, "Run `python -m scripts.reference`."


def test_the_chart_shows_figures_of_the_benchmarks():
    rows = (stock.ROOT / "docs" / "speed.md").read_text().splitlines()
    for name, *seconds in chart.FIGURES:
        assert any(all(f" {each} s" in row for each in seconds) for row in rows), name
        assert all(f">{each} s" in chart.CHART.read_text() for each in seconds), (
            "Run `python -m scripts.chart`."
        )


def messages_in_the_code():
    """The fixed parts of each string that has several words."""
    for path in (stock.ROOT / "tlpool").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            parts = node.values if isinstance(node, ast.JoinedStr) else [node]
            texts = [part.value for part in parts if isinstance(part, ast.Constant)]
            fixed = [piece for text in texts if isinstance(text, str) for piece in text.split("{}")]
            if sum(map(len, fixed)) > 30:
                yield fixed


def test_troubleshooting_quotes_real_messages():
    known = list(messages_in_the_code())
    quoted = re.findall(r"^> (.+)", (stock.ROOT / "docs" / "troubleshooting.md").read_text(), re.M)

    def is_real(message):
        found = (fixed for fixed in known if all(text.strip() in message for text in fixed))
        return any(sum(map(len, fixed)) > len(message) / 4 for fixed in found)

    assert quoted
    assert [message for message in quoted if not is_real(message)] == []


def test_links_between_pages_lead_somewhere_in_a_checkout_too():
    for page in manual.PAGES:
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
    (folder / "scripts").mkdir()  # the real one would reinstall the environment under the running tests
    (folder / "scripts" / "tlpool").symlink_to(folder / "shell" / "bin" / "tlpool")


def shell_line(example, folder):
    if example.language == "sh":
        return example.text
    known = [f"import {name}\n" for name in ("tlpool", "model") if f"{name}." in example.text]
    (folder / "example.py").write_text("".join(known * ("import " not in example.text)) + example.text)
    return "tlpool record -g H100 -o cuda.tlrec -- " * ('"cuda"' in example.text) + "python example.py"


@pytest.mark.slow
def test_the_guides_examples_run(tmp_path):
    """In one folder, with one cache. test_tutorial.py follows the other pages."""
    lay_out(tmp_path)
    shell = manual.Shell(tmp_path, tmp_path / "shell", TILELANG_CACHE_DIR=tmp_path / "cache")
    guides = [e for e in EXAMPLES if e.page not in manual.WALKTHROUGHS and not e.is_excused]
    guides.sort(key=lambda example: [*FIRST, example.page].index(example.page))
    sweeps = [
        example for example in guides if example.language == "toml" and example.file != "pyproject.toml"
    ]
    chosen = {example.text: example for example in guides if example.language in ("sh", "python")}.values()

    for example in sweeps:
        (tmp_path / example.file).write_text(example.text)
    shell.run(f"tlpool warm -g H100 {' '.join(example.file for example in sweeps)}")  # one pool for them all
    for example in chosen:
        if "--address" not in example.text:
            shell.run(shell_line(example, tmp_path))
    with loopback.cluster() as cluster:
        cluster.add()
        shell.env["RAY_TMPDIR"] = os.environ["RAY_TMPDIR"]
        for example in chosen:
            if "--address" in example.text:  # `auto` could find a cluster that is not this one
                shell.run(re.sub(r"--address[ =]\S+", f"--address {cluster.address}", example.text))
