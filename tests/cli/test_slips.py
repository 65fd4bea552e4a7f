"""A newcomer's slips are answered with what to do. Nothing here imports TileLang."""

import shutil
import sys
from pathlib import Path

import pytest

import tlpool
from tests.support import caches, commands, stock
from tlpool.reports import files
from tlpool.sources import sweep


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("warm k.py -g cpu", 'name = "k.py:my_kernel"'),
        ("tune k.py:softmax -g cpu", 'name = "k.py:softmax"'),
        ("check sh k.py", "after any flags: -- sh k.py"),
        ("record -o a.tlrec -- k.py", "`-- python k.py`"),
    ],
)
def test_python_or_a_command_in_the_wrong_place_is_shown_its_place(tmp_path, words, advice):
    (tmp_path / "k.py").write_text("import tilelang")
    assert advice in commands.tlpool(*words.split(), status=2, cwd=tmp_path).stderr


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("warm v1.tlpack", "a bundle of built kernels. `tlpool cache unpack`"),
        ("cache pack b.tlpack v1.tlpack", "a bundle of built kernels"),
        ("tune v1.tlrec", "but a recording"),
        ("warm v1.tlrec r.json", "put --report before"),
        ("check r.csv", "put --report before"),
        ("tune r.html", "put --report before"),
        ("warm h100.toml", "is a GPU profile, and not a sweep file. Put -g before it"),
        ("warm sweeps", "is a folder. Name the files in it, as in sweeps/*.toml"),
        ("warm k.so", "binary data"),
    ],
)
def test_a_file_of_another_kind_is_called_what_it_is(tmp_path, words, advice):
    for file in (
        caches.SAMPLES / "v1.tlpack",
        caches.RECORDING,
        stock.ROOT / "tlpool/core/profiles/h100.toml",
    ):
        shutil.copy(file, tmp_path)
    for name in ("r.json", "r.csv", "r.html"):
        files.write(tlpool.Report([]), tmp_path / name)
    (tmp_path / "sweeps").mkdir()
    (tmp_path / "k.so").write_bytes(b"\x7fELF\0\xff")
    assert advice in commands.tlpool(*words.split(), status=2, cwd=tmp_path).stderr


def test_an_argument_written_as_a_key_is_named_as_typed_and_sent_to_kwargs(tmp_path):
    (tmp_path / "s.toml").write_text('[[kernel]]\nname = "k.py:f"\nM = 256')
    with pytest.raises(tlpool.SetupError, match=r"unknown key 'M'\. An argument .* `kwargs`"):
        sweep.read(tmp_path / "s.toml")


@pytest.mark.parametrize("words", ["record -o a.tlrec", "check"])
def test_a_program_that_fails_early_is_blamed_and_not_its_environment(tmp_path, words):
    no_card = {"PATH": tmp_path}  # hides nvidia-smi
    said = commands.tlpool(*words.split(), "--", shutil.which("false"), status=1, cwd=tmp_path, **no_card)
    assert "the program failed before" in said.stderr
    assert "-g H100" in said.stderr
    assert "PYTHONPATH" not in said.stderr


def test_a_job_prints_its_kernels_name_and_not_its_insides():
    class Wordy:
        def __repr__(self):
            return "generated code"

    assert repr(tlpool.Job(Wordy(), (1,), out_idx=0)) == "Job(<Wordy>, args=(1,), kwargs={}, out_idx=0)"


def test_what_is_not_a_job_is_told_how_to_become_one(tmp_path):
    with tlpool.Pool("cpu", tmp_path, workers=1) as pool:
        for kernel in (sys.exit, "k.py:f", ["k.py:f"]):
            with pytest.raises(tlpool.SetupError, match=r"Write tlpool\.Job\(kernel, args\)"):
                pool.warm(kernel)
        for file in ("s.toml", Path("a.tlrec")):
            with pytest.raises(tlpool.SetupError, match="for the `tlpool` command"):
                pool.warm(file)


def test_a_missing_or_run_together_gpu_type_is_shown_the_flag(tmp_path):
    (tmp_path / "s.toml").write_text('[[kernel]]\nname = "k.py:f"')
    bare = {"cwd": tmp_path, "PATH": tmp_path, "TILELANG_DEFAULT_TARGET": ""}
    assert "Name one with -g" in commands.tlpool("warm", "s.toml", status=2, **bare).stderr
    assert "-g H100 -g A100" in commands.tlpool("warm", "s.toml", "-g", "L4,B200", status=2, **bare).stderr


def test_a_report_prints_as_one_line():
    result = tlpool.Result(job=tlpool.Job("k.py:f"), gpu="cpu", status=tlpool.Status.BUILT)
    assert str(tlpool.Report([result], 2)) == "1 job in 2.0 s: 1 built"
