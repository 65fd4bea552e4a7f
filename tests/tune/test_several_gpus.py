"""Trials are spread over cards and nodes, and the finalists meet on one card."""

import json
import os

import psutil
import pytest

import tlpool
from tests.support import loopback, processes, stock
from tests.support.cards import SimulatedCard, simulated_sweep
from tlpool import Job
from tlpool.core import gpus
from tlpool.fleet.gpu_connection import SUPERVISOR

CONFIGS = [{"ms": 1 + number / 100} for number in range(24)]


def test_a_slow_card_does_not_keep_the_best_config_from_winning(cache):
    cards = [SimulatedCard("slow", slowdown=1.4), SimulatedCard("fast"), SimulatedCard("as fast")]
    (tuned,) = simulated_sweep(cache, [(Job("k:f"), CONFIGS)], cards)
    assert CONFIGS[0] in cards[0].screened and all(card.screened for card in cards)
    assert sum(len(card.screened) for card in cards) == len(CONFIGS)
    (host,) = [card for card in cards if card.timed_again]
    assert (tuned.config, tuned.node, tuned.latency_ms) == (CONFIGS[0], host.node, host.slowdown)

    (again,) = simulated_sweep(cache, [(Job("k:f"), CONFIGS)], [idle := SimulatedCard("another")])
    assert (again.config, idle.screened, idle.timed_again) == (CONFIGS[0], [], [])


def test_a_final_whose_card_is_lost_starts_again_on_another(cache):
    lost = []

    def lose_the_first_host(card):
        if len(card.timed_again) == 5 and not lost:
            lost.append(card)
            card.is_lost = True

    cards = [SimulatedCard(name, slowdown, lose_the_first_host) for name, slowdown in [("a", 1), ("b", 1.1)]]
    (tuned,) = simulated_sweep(cache, [(Job("k:f"), CONFIGS)], cards)
    (host,) = set(cards) - set(lost)
    finalists = [trial for trial in tuned.trials if trial.finalist]
    assert (tuned.config, tuned.node, tuned.partial) == (CONFIGS[0], host.node, False)
    assert all(trial.latency_ms == trial.config["ms"] * host.slowdown for trial in finalists)
    assert not any(trial.spread_ms for trial in finalists)  # no sample of the lost card's is among them


@pytest.mark.slow
def test_ray_gives_each_connection_a_card_of_its_own():
    with loopback.cluster() as cluster:
        for cards in ("4,5", "7"):
            cluster.add("H100", env={"CUDA_VISIBLE_DEVICES": cards}, num_gpus=len(cards.split(",")))
        import ray

        from tlpool.fleet.ray.gpu_connection import cluster_gpus

        ray.init(address=cluster.address, log_to_driver=False)
        connections = []
        try:
            for connection in (connections := cluster_gpus(gpus.resolve("H100"))):
                connection.open()
            commands = list(map(psutil.Process.cmdline, processes.ours()))
        finally:
            for connection in connections:
                connection.close()
            ray.shutdown()
    assert sorted(command[-1] for command in commands if SUPERVISOR in command) == ["4", "5", "7"]


@pytest.mark.slow
@pytest.mark.gpu
def test_two_nodes_share_the_trials_on_real_cards_and_one_holds_the_final(cache, tmp_path):
    """With one card, both nodes are given that card."""
    cards = (gpus.visible(gpus.local_cards(), os.environ.get("CUDA_VISIBLE_DEVICES")) * 2)[:2]
    (measurers := tmp_path / "measurers").mkdir()
    file, good = stock.KERNELS / "tunable_gpu.py", [{"threads": threads} for threads in (128, 256, 512)]
    with loopback.cluster() as cluster:
        for card in cards:
            env = {"CUDA_VISIBLE_DEVICES": card.uuid, "MEASURERS": str(measurers)}
            cluster.add(gpus.ray_labels(card.name)[0], cores=2, env=env, num_gpus=1)
        with tlpool.Pool(cache_dir=cache, address=cluster.address) as pool:
            tuned = pool.tune(
                Job(f"{file}:double", (1 << 24,)),
                [*good, {"vice": "wrong"}],
                reference=f"{file}:doubled",
                inputs=f"{file}:inputs_once_two_measure",
            )
    print(tuned.card, *tuned.trials, *tuned.notes, sep="\n")
    assert [trial.status for trial in tuned.trials] == ["ok", "ok", "ok", "wrong"] and not tuned.partial
    assert {note.read_text() for note in measurers.iterdir()} == {card.uuid for card in cards}
    used = {True: set(), False: set()}
    for record in (json.loads(saved.read_text()) for saved in cache.glob("tlpool/trials-v1/*")):
        used[record["final"]].update(ran["gpu"] for ran in record["results"].values())
    assert used[False] == {0, 1} and len(used[True]) == 1
