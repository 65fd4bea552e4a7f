"""The placement groups that ask for nodes. Ray checks them here, and no cluster is started."""

import pytest
import ray
from ray.util.placement_group import validate_placement_group

from tlpool.fleet.ray.cluster import ACCELERATOR_LABEL
from tlpool.fleet.ray.demand import Demand
from tlpool.fleet.scaling import NodeKind

ANY = NodeKind(frozenset(), excludes=True)


@pytest.fixture
def groups(monkeypatch):
    """Each pending group, as its bundles' selectors."""
    pending = []

    def create(bundles, bundle_label_selector):
        validate_placement_group(bundles, bundle_label_selector=bundle_label_selector)
        pending.append(bundle_label_selector)
        return bundle_label_selector

    monkeypatch.setattr(ray.util, "placement_group", create)
    monkeypatch.setattr(ray.util, "remove_placement_group", pending.remove)
    return pending


@pytest.mark.parametrize("odd", ["H100 PCIe", "AMD-Radeon-(TM)-Pro", "x" * 64, ""])
def test_a_profiles_label_that_ray_would_refuse_is_passed_over(groups, odd):
    both, alone = frozenset(["H100", odd]), frozenset([odd])
    Demand().publish({NodeKind(both, excludes=True): 1, NodeKind(alone, excludes=False): 1}, set())
    assert groups == [[{ACCELERATOR_LABEL: "!in(H100)"}]]


@pytest.mark.parametrize("call", ["placement_group", "remove_placement_group"])
def test_no_demand_is_left_after_ray_has_failed_halfway(groups, monkeypatch, call):
    demand, works = Demand(), getattr(ray.util, call)
    demand.publish({}, {"node"})

    def fails(*args, **options):
        if len(groups) == 1:
            raise ConnectionError
        return works(*args, **options)

    with monkeypatch.context() as patch, pytest.raises(ConnectionError):
        patch.setattr(ray.util, call, fails)
        demand.publish({ANY: 3}, {"node"})
        demand.publish({}, {"node"})
    demand.publish({}, {"node"})
    assert not groups
