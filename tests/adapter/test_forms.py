"""Every form of kernel takes one path. One pool builds them all, and the tests read its results."""

import re

import pytest

import tlpool
from tests.support import stock
from tlpool import Job, Tensor
from tlpool.jobs import DType

pytestmark = pytest.mark.slow

FORMS = stock.KERNELS / "forms.py"


def job(name, *args, **kwargs):
    return Job(f"{FORMS}:{name}", args, kwargs)


JOBS = {
    "lazy": job("lazy", 32),
    "same key": job("lazy", n=32),
    "eager": job("eager", Tensor((34,), "float32"), step=2.0),
    "eager by constant": job("eager", n=35),
    "factory": Job(job("factory", 36, DType("float16")), kwargs={"step": 3.0}),
    "prim func": Job(f"{FORMS}:PRIM_FUNC", out_idx=[1], pass_configs={"tl.enable_fast_math": True}),
    "returns a prim func": Job(f"{FORMS}:program", (37,), out_idx=1),
    "forwarding": job("forwarding", Tensor((38,), "float32")),
    "called": job("called", Tensor((39,), "float32")),
    "every route": job("every_route"),
    "chained": job("chained"),
    "tuned": job("tuned", 50),
    "tuned with a config": job("tuned", 50, step=9.0),
    "tuned inside": job("tuned_inside"),
    "allocates": job("allocates"),
    "asks": job("asks_the_device"),
    "import": Job(f"{stock.KERNELS}/at_import.py:fresh"),
    "remembered": Job(f"{stock.KERNELS}/at_import.py:remembered"),
    "callback one": Job(f"{stock.KERNELS}/with_callback.py:one"),
    "callback two": Job(f"{stock.KERNELS}/with_callback.py:two"),
}
BAD = {
    "mistyped": (job("eager", Tensor((34,), "float32"), stpe=2.0), "'stpe'. Did you mean 'step'?"),
    "mistyped behind a stand-in": (job("called", Tensor((34,), "float32"), stpe=2.0), "'stpe'"),
    "mistyped lazy": (job("lazy", 32, stpe=2.0), "'stpe'"),
    "no such kernel": (job("lazzy"), "Did you mean 'lazy'?"),
    "no kernel": (job("nothing"), "asked TileLang for no kernel"),
    "only at import": (Job(f"{stock.KERNELS}/at_import.py:nothing"), "asked TileLang for no kernel"),
    "factory alone": (job("factory", 36, DType("float16")), "factory"),
    "stand-in": (job("wants_source"), "'get_kernel_source'"),
    "target": (job("fixed_target"), "sm_80"),
    "temperature": (job("swallows", "torch.cuda.temperature()"), "torch.cuda.temperature()"),
    "uuid": (
        job("swallows", "torch.cuda.get_device_properties(0).uuid"),
        "cannot answer torch.cuda.get_device_properties().uuid",
    ),
    "meta values": (job("swallows", "torch.empty(1, device='meta').item()"), "item() failed"),
    "options": (Job(f"{FORMS}:lazy", (32,), out_idx=0), "out_idx"),
}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    jobs = {**JOBS, **{name: job for name, (job, _) in BAD.items()}}
    with tlpool.Pool("H100", cache) as pool:
        others = {gpu: pool.submit(job("asks_the_device"), gpu) for gpu in ("H100-PCIe", "sm_80")}
        others["cpu"] = pool.submit(job("lazy", 32), "cpu")
        results = dict(zip(jobs, pool.warm(jobs.values()).results, strict=True))
        results["again"] = pool.warm([JOBS["lazy"], JOBS["tuned"]])
    return cache, results | {gpu: future.result() for gpu, future in others.items()}


@pytest.fixture
def results(built):
    return built[1]


@pytest.mark.parametrize("name", JOBS)
def test_each_form_is_built(results, name):
    assert results[name].ok, results[name].error


def test_stock_tilelang_hits_them_all(built):
    stock.assert_hits(
        built[0],
        """
        from forms import *
        meta = lambda n: torch.empty(n, device="meta")
        lazy(32), lazy(132, step=9.0), lazy(114, step=9.0), lazy(48), factory(36, T.float16)(3.0)
        every_route(), lazy(61), lazy(62)
        eager.compile(meta(34), step=2.0), eager.compile(meta(35)), eager.compile(meta(47))
        forwarding.compile(meta(38)), eager.compile(meta(39))
        tilelang.compile(PRIM_FUNC, out_idx=[1], pass_configs={"tl.enable_fast_math": True})
        tilelang.compile(program(37), out_idx=1)
        tuned(50, step=9.0), tuned.jit_impl(50, step=2.0)
        tilelang.compile(program(51, step=5.0), out_idx=[-1])
        import at_import, with_callback
        at_import.fresh(), with_callback.two()
        target("cpu")
        assert tilelang.compile(program(32), out_idx=[-1])(torch.zeros(32)).sum() == 32
        """,
    )


@pytest.mark.parametrize("name", BAD)
def test_a_bad_job_fails_and_names_the_cause(results, name):
    assert results[name].status == "failed"
    assert BAD[name][1] in results[name].error.splitlines()[0]


def test_one_key_is_built_once(results):
    assert {results["lazy"].status, results["same key"].status} == {"built", "cached"}
    assert results["again"].counts["cached"] == 2


def test_every_route_is_captured(results):
    assert sorted(a.params[0].shape for a in results["every route"].artifacts) == [
        (n,) for n in range(40, 47)
    ]
    with pytest.raises(ValueError, match="7 kernels"):
        results["every route"].load()


def test_autotune_builds_every_config_and_lists_the_bad_one(results):
    assert [a.status for a in results["tuned"].artifacts] == ["built", "built", "failed"]
    assert results["tuned"].artifacts[2].config == "step=None"
    assert len(results["tuned with a config"].artifacts) == 1
    assert len(results["tuned inside"].artifacts) == 2


def test_kernels_made_at_import_are_not_the_jobs(results):
    assert [a.params[0].shape for a in results["import"].artifacts] == [(62,)]
    assert [a.params[0].shape for a in results["remembered"].artifacts] == [(61,)]


def test_the_profile_answers_for_its_own_model(results):
    assert [results[name].artifacts[0].params[0].shape for name in ("asks", "H100-PCIe")] == [(132,), (114,)]
    assert "cannot answer torch.cuda.get_device_properties().multi_processor_count" in results["sm_80"].error


def test_a_callback_reaches_its_own_kernels_and_no_others(results):
    last_lines = [
        a.source.splitlines()[-1] for n in ("callback one", "callback two") for a in results[n].artifacts
    ]
    assert last_lines == ["// stamped", "// stamped", "// stamped again"]
    others = [a for name in JOBS if "callback" not in name for a in results[name].artifacts if a.ok]
    assert not any("stamped" in a.source for a in others)


def test_an_artifact_describes_its_kernel(results):
    (artifact,) = results["factory"].artifacts
    assert (artifact.name, artifact.threads, artifact.spills, artifact.shared_memory) == ("add", 32, 0, 0)
    assert [(p.dtype, p.shape) for p in artifact.params] == [("float16", (36,))] * 2
    assert artifact.registers > 0
    assert artifact.path.name == artifact.key
    assert results["again"].results[0].artifacts[0].registers == results["lazy"].artifacts[0].registers


def test_objects_travel_from_a_script_with_no_main_guard_and_load_after_closing(tmp_path):
    (tmp_path / "script.py").write_text(
        """
import torch, tilelang, tilelang.language as T, tlpool, forms

@T.macro
def double(x, y, i):
    y[i] = x[i] * FACTOR

FACTOR = 2

@tilelang.jit(out_idx=[-1])
def mine(n):
    @T.prim_func
    def main(x: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32")):
        with T.Kernel(1):
            for i in T.serial(n):
                double(x, y, i)
    return main

mine(4)  # a jit object that has compiled cannot be pickled as it is
tuned = tilelang.autotune(configs=[{"n": 5}, {"n": 6}])(mine)
jobs = [
    tlpool.Job(mine, (8,)),
    tlpool.Job(tuned),
    tlpool.Job(forms.program(9), out_idx=[1]),
    tlpool.Job(forms.typed, (forms.Settings(10, torch.float32), (1, 2), T.float16)),
    tlpool.Job(forms.eager, (torch.zeros(11),)),
]
with tlpool.Pool("cpu", cache_dir="elsewhere") as pool:
    report = pool.warm(jobs)
assert report.ok, [result.error for result in report.results]
tilelang.JITKernel._compile_and_create_adapter = None
assert report.results[0].load()(torch.ones(8)).tolist() == [2] * 8
assert report.results[3].load()(torch.ones(10)).tolist() == [4] * 10
print(report.counts["built"], report.results[0].job, report.results[4].job)
"""
    )
    printed = stock.python(
        "import runpy; runpy.run_path('script.py', run_name='__main__')",
        {"TILELANG_DEFAULT_TARGET": "c"},
        tmp_path,
    )
    assert printed.splitlines()[-1] == "5 mine(8) eager(float32[11])"


def test_a_job_is_told_where_it_was_given_invented_values(results):
    assert re.search(r"forms.py:\d+: Values were invented for a tensor's contents", results["allocates"].log)
