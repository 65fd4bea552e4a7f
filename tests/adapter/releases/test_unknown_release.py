"""Plain mode, on a copy of the newest TileLang with another version number and other private names."""

import sys

import pytest

from tests.support import commands, copies, stock

RENAMED = """_get_cache_namespace _publish_kernel_to_disk _write_manifest _build_kernel _par_compile_process
    _is_lazy_style p1_cache _load_result_from_disk _init_logger_handlers _resource_usage _macro_template
    _try_eval _call_form_cache _ensure_jit_functions"""
EDITS = {
    "cache/__init__.py": {
        "def _resolve_cache_dispatch(": "def _resolve_cache_dispatch(func,",
        "= _resolve_cache_dispatch(": "= _resolve_cache_dispatch(func,",
    },
    "cache/kernel_cache.py": {"def _generate_key(\n        self,": "def _generate_key(self, *, salt=0,"},
    "jit/__init__.py": {"= _resolve_cache_dispatch(": "= _resolve_cache_dispatch(None,"},
    "**/*.py": {name: f"{name}_v2" for name in RENAMED.split()},
}
SWEEP = f"""
gpus = ["H100"]
[[kernel]]
name = "{stock.KERNELS}/forms.py:lazy"
args = [32]
[[kernel]]
name = "{stock.KERNELS}/forms.py:chained"
[[kernel]]
name = "{stock.KERNELS}/forms.py:tuned_inside"
"""
NOTICE = "It works in plain mode"


@pytest.mark.slow
def test_plain_mode_builds_what_stock_then_hits_and_says_so_once(tmp_path, cache):
    copy = copies.make(tmp_path / "copy", "0.2.0", EDITS)

    def tlpool(*words, **options):
        return commands.tlpool(*words, cwd=tmp_path, version=copy, TILELANG_CACHE_DIR=cache, **options)

    program = [sys.executable, "-c", stock.RARE_GC + "import forms; forms.lazy(70)"]
    assert tlpool("record", "-g", "H100", "-o", "a.tlrec", "--", *program).stderr.count(NOTICE) == 1
    (tmp_path / "sweep.toml").write_text(SWEEP)
    first = tlpool("warm", "sweep.toml", "a.tlrec", status=1)
    assert first.stderr.count(NOTICE) == 1
    assert "3 built, 1 failed" in first.stdout
    assert "has no tilelang.autotuner.tuner:AutoTuner._ensure_jit_functions" in first.stdout + first.stderr
    assert "3 cached, 1 failed" in tlpool("warm", "sweep.toml", "a.tlrec", status=1).stdout
    calls = """
        import forms
        forms.lazy(70), forms.lazy(32), forms.lazy(48), forms.eager.compile(torch.empty(47))
        print(tilelang.__version__)
    """
    env = {"PYTHONPATH": commands.environment(copy)["PYTHONPATH"]}
    assert stock.assert_hits(cache, calls, env=env).split()[-1] == "0.2.0"


def test_a_release_without_a_name_that_plain_mode_needs_is_refused_before_any_work(tmp_path, cache):
    copy = copies.make(tmp_path / "copy", "0.2.0", {"cache/*.py": {"_generate_key": "_make_key"}})
    (tmp_path / "sweep.toml").write_text(SWEEP)
    done = commands.tlpool("warm", "sweep.toml", "--cache-dir", cache, cwd=tmp_path, version=copy, status=2)
    assert "TileLang 0.2.0, which has no tilelang.cache.kernel_cache:KernelCache._generate_key" in done.stderr
    assert not list(cache.glob("0*"))
