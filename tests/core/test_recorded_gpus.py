from pathlib import Path

from tlpool.core import gpus, recorded_gpus


def test_naming_the_card_keeps_the_kernels_that_fix_a_target_which_it_runs():
    held = [gpus.resolve("H100"), gpus.exact("sm_90"), gpus.resolve("cpu"), gpus.resolve("A100")]
    assert recorded_gpus.chosen_types(Path("a.tlrec"), held, held[:1]).keys() == {"H100", "sm_90", "cpu"}
