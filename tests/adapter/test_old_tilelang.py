"""TileLang 0.1.12, which vLLM and SGLang pin: pooled builds are hit, and equal stock's."""

import shutil

import pytest

import tlpool
from tests.support import commands, machine_code, stock
from tlpool import Job, Tensor
from tlpool.cache import notes
from tlpool.cache.store import Cache

pytestmark = pytest.mark.slow

COMPARED = [
    ("kernels", "gemm", (512, 512, 512)),
    ("kernels", "gemm", (512, 512, 256)),
    ("kernels", "rms_norm", (64, 1024)),
    ("unusual", "two_launches", (64,)),
]
CALLS = "import kernels, unusual\n" + "".join(f"{m}.{name}(*{args})\n" for m, name, args in COMPARED)
FILES = {"kernels": stock.SAMPLES, "unusual": stock.KERNELS / "unusual.py"}
FORMS = stock.KERNELS / "forms.py"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    jobs = [Job(f"{FILES[module]}:{name}", args) for module, name, args in COMPARED]
    jobs += [Job(f"{FORMS}:eager", (Tensor((34,), "float32"),)), Job(f"{FORMS}:tuned_inside")]
    jobs += [Job(f"{FORMS}:asks_the_device"), Job(f"{stock.KERNELS}/deferring.py:lazy", (4,))]
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(commands.OLD_TILELANG)  # workers take the caller's path
        patch.setenv("PYTHONPATH", str(commands.OLD_TILELANG), prepend=":")
        with tlpool.Pool("H100", cache, workers=1) as pool:  # one core, so that batches form
            report = pool.warm(jobs)
        report.raise_for_failures()
        yield cache, report.results


def test_stock_tilelang_hits_them_all_and_they_load(built):
    cache, results = built
    code = f"""
import forms
forms.eager.compile(torch.empty(34)), forms.lazy(132, step=9.0)
tilelang.compile(forms.program(51, step=5.0), out_idx=[-1])
del sys.modules["tlpool"]
from pathlib import Path
from tlpool.cache import notes, store
from tlpool.adapter import load
request = notes.read(store.Cache([Path("{cache}")]), "{results[-1].artifacts[0].key}").request
kernel = load.load(request, Path("{cache}", request.entry))
print(tilelang.__version__, "__global__" in kernel.get_kernel_source())
"""
    assert stock.assert_hits(cache, CALLS + code).splitlines()[-1] == "0.1.12 True"


def test_pooled_machine_code_equals_stocks(built, tmp_path):
    cache, results = built
    stock.build(tmp_path, CALLS)
    for result in results[: len(COMPARED)]:
        entry = result.artifacts[0].path
        request = notes.read(Cache([cache]), entry.name).request
        (path,) = [path for path in (request.entry, *request.alias_entries) if (tmp_path / path).exists()]
        twin = tmp_path / path
        assert "ptxas" in result.seconds  # only a pooled build has this phase
        assert any(name.startswith(".text") for name in machine_code.sections(entry))
        assert machine_code.sections(entry) == machine_code.sections(twin)
        assert sorted(file.name for file in entry.iterdir()) == sorted(file.name for file in twin.iterdir())
        assert Cache([tmp_path]).examine(path).damage is None
    ours, stocks = ({p.name for p in root.glob("0.1.12/cuda-binaries/*.cubin")} for root in (cache, tmp_path))
    assert len(stocks) == len(COMPARED)
    assert stocks <= ours


@pytest.mark.parametrize("name", ["executable.so", "params.pkl", "cuda-binaries"])
def test_a_file_cut_short_is_found_though_there_is_no_manifest(built, cache, name):
    shutil.copytree(built[0], cache)
    file = next(cache.glob("*/cuda-binaries/*" if name == "cuda-binaries" else f"*/*/kernels/*/{name}"))
    entry = str((file if name == "cuda-binaries" else file.parent).relative_to(cache))
    assert Cache([cache]).find(entry)
    file.write_bytes(file.read_bytes()[:-1])
    assert "cut short" in Cache([cache]).examine(entry).damage
    assert Cache([cache]).find(entry) is None
