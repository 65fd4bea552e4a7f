"""The simulation gives a program the devices, types and small values that an H100 gives it."""

import json
import subprocess
import sys

import pytest

from tests.support import commands, stock
from tlpool.core import gpus

PROGRAM = (sys.executable, stock.ROOT / "tests" / "programs" / "cuda_facts.py")
ON_AN_H100 = json.loads((stock.ROOT / "tests" / "programs" / "cuda_facts.json").read_text())


def simulated(folder, gpu):
    return json.loads(
        commands.tlpool("record", "-g", gpu, "-o", folder / "none", "--", *PROGRAM, status=2).stdout
    )


@pytest.fixture(scope="module")
def facts(tmp_path_factory):
    return simulated(tmp_path_factory.mktemp("facts"), "H100")


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_AN_H100)
def test_each_fact_is_as_on_an_h100(facts, name):
    assert facts[name] == ON_AN_H100[name]


@pytest.mark.slow
@pytest.mark.gpu
def test_the_card_in_this_machine_agrees_with_its_simulation(tmp_path):
    assert simulated(tmp_path, gpus.default().name) == json.loads(subprocess.check_output(PROGRAM))
