import pytest

from tlpool.core import gpus
from tlpool.fleet import scaling
from tlpool.fleet.placement import Node
from tlpool.fleet.scaling import TASKS_PER_CORE, Backlog

H100, A100, CPU = map(gpus.resolve, ("H100", "A100", "cpu"))
PLAIN, ODD = Node("a", "a", None, 8), Node("b", "b", "Unheard-of", 8)


def by_labels(backlogs, policy="default", limit=None):
    """The cores that are asked for, by which of four kinds of node could give them."""
    asked = scaling.shortfall(backlogs, [PLAIN, ODD], policy, limit)
    labels = (None, "H100", "A100", ODD.label)
    return {
        tuple(label for label in labels if (label in kind.labels) != kind.excludes): cores
        for kind, cores in asked.items()
    }


@pytest.mark.parametrize(
    ("worth", "limit", "more"),
    [(8, None, 0), (20, None, 12), (20, 10, 2), (20, 4, 0), (9999, None, 248), (9999, 2000, 1992)],
)
def test_demand_follows_the_queue_up_to_the_limit(worth, limit, more):
    asked = by_labels([Backlog(H100, worth * TASKS_PER_CORE, {PLAIN: 8})], limit=limit)
    assert asked == ({(None,): more} if more else {})


def test_types_share_nodes_with_no_gpu_and_the_limit():
    both = [Backlog(profile, 10 * TASKS_PER_CORE, {PLAIN: 8}) for profile in (H100, A100)]
    assert by_labels(both) == by_labels(both, "any") == {(None,): 12}
    apart = [Backlog(profile, 10 * TASKS_PER_CORE, {}) for profile in (H100, A100)]
    assert by_labels(apart, "pinned", 15) == {("H100",): 10, ("A100",): 5}


@pytest.mark.parametrize(
    ("profile", "policy", "labels"),
    [
        (H100, "default", (None, "H100")),
        (H100, "pinned", ("H100",)),
        (H100, "any", (None, "H100", "A100", ODD.label)),
        (CPU, "default", (None,)),
        (CPU, "pinned", (None,)),
    ],
)
def test_a_type_that_waits_asks_for_one_core_of_any_node_that_fits(profile, policy, labels):
    assert by_labels([Backlog(profile, 9999, {}, is_waiting=True)], policy) == {labels: 1}
