"""The caller's tensors, on their way to the process that measures."""

import os

import pytest

from tests.support import stock

pytestmark = pytest.mark.slow

# A script, so that its functions travel by value. Each reference knows the answer for its own input only.
SCRIPT = """
import os
os.environ["TILELANG_DEFAULT_TARGET"] = "c"
import pytest, tilelang, tlpool, torch, tunable
from tilelang.autotuner import set_autotune_inputs
from tlpool import Job
from tlpool.core import gpus
from tlpool.pool import executor_of
from tlpool.tune.spec import Limits, TuneSpec
from tlpool.tune.tuning import Tuning

a, weights = torch.arange(70.0)[6:], torch.nn.Linear(64, 64, bias=False)
doubled, huge = a * 2, torch.empty(513 << 20, dtype=torch.uint8)
odd = [torch.arange(12).view(3, 4).T[1:], torch.ones(1).expand(5), torch.tensor(True), torch.empty(0, 3),
       torch.arange(4.0).to(torch.float8_e4m3fn), torch.tensor([1j]).conj()]
described = [(each.tolist(), each.stride(), each.dtype) for each in odd]
weights.weight.data = 2 * torch.eye(64)
PLAIN, CONFIGS = Job("tunable:double", (64,)), [{"work": 100}]

def checks_the_odd_ones(params):
    assert [(each.tolist(), each.stride(), each.dtype) for each in odd] == described
    return [a]

decorate = tilelang.autotune(configs=CONFIGS, supply_prog=lambda params: [a], ref_prog=lambda x: doubled)
own = decorate(tunable.double)

def under_a_capture(x=None):
    with set_autotune_inputs(a if x is None else x):
        return tunable.tuned(64)

def mixes(x):
    assert (x + a).is_meta and huge.is_meta
    return tunable.tuned(64)

def search(job, configs=CONFIGS, reference=lambda x: doubled, inputs=None):
    return TuneSpec.checked(job, configs, reference, inputs, None, None)

cases = {
    "supplier": search(PLAIN, inputs=lambda params: [a]),
    "layouts": search(PLAIN, inputs=checks_the_odd_ones),
    "module": search(PLAIN, reference=lambda x: weights(x)),
    "decorator": search(Job(own, (64,)), reference=None),
    "job's capture": search(Job(under_a_capture), None),
    "mixed": search(Job(mixes, (a,)), None, inputs=lambda params: [a]),
    "argument": search(Job(under_a_capture, (a,)), None),
}
with set_autotune_inputs(a):
    cases["caller's capture"] = search(Job("tunable:tuned", (64,)))

with tlpool.Pool("cpu", "cache", workers=1) as pool:
    ran = dict(zip(cases, Tuning(executor_of(pool), gpus.resolve("cpu"), [*cases.values()], Limits()).run()))
    refused = ran.pop("argument")
    bad = {name: tuned.error for name, tuned in ran.items() if not (tuned.ok and tuned.checked)}
    assert not bad, bad
    assert "`set_autotune_inputs` was given a meta tensor" in refused.error and "`inputs`" in refused.error
    for name in ("job's capture", "caller's capture"):
        assert "set_autotune_inputs" in " ".join(ran[name].notes)

    weights.weight.data *= 2  # other data is another check
    assert pool.tune(PLAIN, CONFIGS, reference=lambda x: weights(x)).trials[0].status == "wrong"
    with pytest.raises(tlpool.SetupError, match="513 MiB of tensors, and the limit is 512 MiB"):
        pool.tune(PLAIN, CONFIGS, inputs=lambda params: [huge])
"""


def test_what_a_supplier_or_a_reference_holds_arrives_with_its_data(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    path = os.pathsep.join(map(str, [stock.ROOT, stock.KERNELS]))
    stock.python(
        "import runpy; runpy.run_path('script.py', run_name='__main__')", {"PYTHONPATH": path}, tmp_path
    )
