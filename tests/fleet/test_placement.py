import msgspec
import pytest

from tlpool.adapter.toolchain import Toolchain
from tlpool.core import gpus
from tlpool.fleet import placement
from tlpool.fleet.eligibility import Eligibility
from tlpool.fleet.placement import Node, NodeFacts, NodeLoad

H100 = gpus.resolve("H100")
TYPED, SPARE, FOREIGN = (
    Node("1", "typed", "H100", 4),
    Node("2", "spare", None, 4),
    Node("3", "foreign", "A100", 4),
)


def facts(nvcc="13.0.88", glibc="2.36", machine="x86_64", card=None, libraries=()):
    return NodeFacts(Toolchain("0.1.16", nvcc, machine, glibc), card, libraries)


def vetted(known, caller=None, policy="default"):
    warnings = []
    eligibility = Eligibility(policy, caller or facts(), warnings.append)
    eligibility.facts.update(known)
    return eligibility, eligibility.candidates(H100, list(known)), warnings


@pytest.mark.parametrize(
    ("policy", "used"), [("pinned", [TYPED]), ("default", [TYPED, SPARE]), ("any", [TYPED, SPARE, FOREIGN])]
)
def test_placement_chooses_the_nodes(policy, used):
    assert vetted(dict.fromkeys([TYPED, SPARE, FOREIGN], facts()), policy=policy)[1] == used


def test_plain_mode_is_announced_once_for_all_nodes():
    unknown = NodeFacts(Toolchain("0.2.0", "13.0.88", "x86_64", "2.36"), None, ())
    _, used, (warning,) = vetted({TYPED: unknown, SPARE: unknown}, unknown)
    assert used == [TYPED, SPARE] and "plain mode" in warning


def test_a_bare_architecture_has_the_nodes_of_its_models():
    assert placement.is_of_type(TYPED, gpus.resolve("sm_90a"))
    assert not placement.is_of_type(FOREIGN, gpus.resolve("sm_90a"))


def test_a_plain_architecture_from_a_recording_has_them_too():
    assert placement.is_of_type(TYPED, gpus.Profile(1, "sm_90", "sm_90"))


def test_a_profile_with_no_labels_has_the_nodes_of_its_card_and_no_others():
    dumped = gpus.Profile(1, "NVIDIA L40", "sm_89", properties={"name": "NVIDIA L40"})
    fitting = [
        label for label in ("L4", "L40", "L40S") if placement.is_of_type(Node("", "", label, 1), dumped)
    ]
    assert fitting == ["L40"]


@pytest.mark.parametrize(
    ("theirs", "word"),
    [
        (facts(nvcc="13.5.1"), "nvcc is 13.5.1"),
        (facts(nvcc=None), "no nvcc"),
        (facts(machine="aarch64"), "aarch64"),
        (facts(glibc="2.39"), "glibc"),
    ],
)
def test_the_nodes_of_the_type_set_the_standard_and_not_the_caller(theirs, word):
    _, used, (warning,) = vetted({TYPED: facts(), SPARE: theirs}, caller=theirs)
    assert used == [TYPED]
    assert word in warning


def test_builders_must_agree_even_if_the_caller_has_no_nvcc():
    more = [Node(f"{n}", f"{n}", None, 1) for n in (7, 8)]
    assert vetted({SPARE: facts("13.5.1"), **dict.fromkeys(more, facts())}, caller=facts(None))[1] == more


def test_the_first_node_of_the_type_takes_the_standard_from_the_caller():
    eligibility, used, warnings = vetted({SPARE: facts()})
    assert used == [SPARE]
    eligibility.facts[TYPED] = facts("13.5.1")
    assert eligibility.candidates(H100, [SPARE, TYPED]) == [TYPED]
    assert "Warm again" in warnings[0]


def test_a_card_that_differs_from_its_profile_is_reported_and_still_used():
    _, used, (warning,) = vetted({TYPED: facts(card="NVIDIA H100 PCIe")})
    assert used == [TYPED]
    assert "Build for H100-PCIe" in warning


def test_library_paths_that_differ_from_the_standard_are_foreign():
    eligibility, _, _ = vetted({TYPED: facts(libraries=("/a", "/b")), SPARE: facts(libraries=("/a", "/c"))})
    assert eligibility.foreign_paths(SPARE, [H100]) == ("/c",)


@pytest.mark.parametrize(
    ("nodes", "queued", "limit", "wants"),
    [
        ([NodeLoad(["a"], 4, 0, 4)] * 3, {"a": 5}, None, [4, 1, 0]),
        ([NodeLoad(["a"], 4, 0, 4)] * 3, {"a": 99}, 6, [4, 2, 0]),
        ([NodeLoad(["a"], 4, 0, 0), NodeLoad(["a"], 4, 0, 4)], {"a": 2}, None, [2, 2]),
        ([NodeLoad(["a"], 4, 0, 4), NodeLoad(["a", "b"], 4, 0, 4)], {"b": 9}, None, [0, 4]),
        ([NodeLoad(["a"], 4, 9, 4), NodeLoad(["a"], 4, 1, 4)], {}, 4, [3, 1]),
    ],
)
def test_cores_follow_the_queues(nodes, queued, limit, wants):
    assert placement.share_cores(nodes, queued, limit) == wants


def test_a_node_with_no_hipcc_is_left_out_for_hip():
    node, standard = Node("1", "n", None, 1), (facts(), "this machine")
    amd = gpus.resolve("MI300X")
    assert "no hipcc" in placement.objection(node, facts(), amd, standard)
    assert placement.objection(node, msgspec.structs.replace(facts(), hipcc=True), amd, standard) is None


def test_another_version_of_an_optional_compiler_is_a_warning():
    def having(**compilers):
        return msgspec.structs.replace(facts(), compilers=compilers)

    node, standard = Node("1", "n", None, 1), (having(dsl="4.9.0"), "this machine")
    assert "dsl 4.8.1, not 4.9.0" in placement.compiler_warning(node, having(dsl="4.8.1"), standard)
    assert placement.compiler_warning(node, having(dsl="4.9.0", other="1"), standard) is None
