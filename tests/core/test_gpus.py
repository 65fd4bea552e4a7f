import json
import os
import platform
import subprocess
import sys
import types
import uuid

import pytest

import tlpool
from tests.support import stock
from tlpool import SetupError
from tlpool.core import gpus
from tlpool.fleet import gpu_connection, placement

L4, H100, A40 = ("NVIDIA L4", "8.9"), ("NVIDIA H100 80GB HBM3", "9.0"), ("NVIDIA A40", "8.6")
UUIDS = [f"GPU-{uuid.UUID(bytes=bytes([0xA0 + number] * 16))}" for number in range(2)]
# Stands in for a driver that counts two cards the other way round than nvidia-smi.
DRIVER = """
#include <string.h>
int cuInit(int flags) { return 0; }
int cuDeviceGet(int *device, int number) { *device = 1 - number; return number > 1; }
int cuDeviceGetUuid(char *uuid, int device) { memset(uuid, 0xA0 + device, 16); return 0; }
"""


def cuda(arch):
    return json.dumps({"kind": "cuda", "arch": arch})


@pytest.fixture
def cards(tmp_path, monkeypatch):
    """Has nvidia-smi list these."""

    def fit(*fitted):
        rows = [
            {"index": str(number), "uuid": UUIDS[number], "name": name, "compute_cap": capability}
            for number, (name, capability) in enumerate(fitted)
        ]
        (tmp_path / "nvidia-smi").write_text(
            f"#!{sys.executable}\nimport sys\nfor row in {rows}:\n"
            "    print(*map(row.get, sys.argv[1].partition('=')[2].split(',')), sep=', ')\n"
        )
        (tmp_path / "nvidia-smi").chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    for name in ("CUDA_VISIBLE_DEVICES", "TILELANG_DEFAULT_TARGET"):
        monkeypatch.delenv(name, raising=False)
    return fit


@pytest.fixture
def warned(caplog, monkeypatch):
    monkeypatch.delenv("TILELANG_DEFAULT_TARGET", raising=False)
    gpus._warn_once.cache_clear()
    return caplog


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("h100", "H100"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H100 PCIe", "H100-PCIe"),
        ("RTX 4090", "RTX4090"),
        ("NVIDIA GeForce RTX 5090", "RTX5090"),
        ("AMD-Instinct-MI300X-OAM", "MI300X"),
        ("AMD-Instinct-MI300X-HF", "MI300X"),
        ("Tesla T4", "T4"),
        ("RTX PRO 6000", "RTXPRO6000"),
        ("NVIDIA B300 SXM6 AC", "B300"),
        ("SM_90a", "sm_90a"),
        ("sm_90", "sm_90a"),
        ("sm_120", "sm_120a"),
        ("sm_100f", "sm_100f"),
        ("sm_89", "sm_89"),
        ("gfx942", "gfx942"),
        ("CPU", "cpu"),
    ],
)
def test_spellings(spelling, name):
    assert gpus.resolve(spelling).name == name


def test_an_unknown_name_gets_the_nearest():
    with pytest.raises(SetupError, match="Did you mean 'B200'"):
        gpus.resolve("b2000")


@pytest.mark.parametrize("profile", gpus.shipped(), ids=lambda profile: profile.name)
def test_a_shipped_profile_has_a_source_and_survives_a_file(profile, tmp_path):
    assert profile.source
    assert all(gpus.find(spelling) == profile for spelling in (profile.name, *profile.aliases))
    if profile.kind == "cuda":
        assert gpus.capability(profile.arch) == (profile.properties["major"], profile.properties["minor"])
    (tmp_path / "card.toml").write_text(profile.to_toml())
    assert gpus.resolve(tmp_path / "card.toml") == profile


def test_a_newer_profile_format_is_refused(tmp_path):
    (tmp_path / "card.toml").write_text("version = 2")
    with pytest.raises(SetupError, match="newer tlpool"):
        gpus.resolve(tmp_path / "card.toml")


def test_with_no_card_the_default_is_tilelangs_target_else_an_error(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("TILELANG_DEFAULT_TARGET", '{"kind": "cuda", "arch": "sm_89"}')
    assert gpus.default().arch == "sm_89"
    monkeypatch.delenv("TILELANG_DEFAULT_TARGET")
    with pytest.raises(SetupError, match="A100"):
        gpus.default()


def test_a_changed_architecture_is_named_and_the_exact_one_can_be_had(warned):
    assert [gpus.resolve("sm_120").arch, gpus.resolve("sm_120").arch] == ["sm_120a"] * 2
    (warning,) = warned.messages
    assert "sm_120a" in warning and "TILELANG_DEFAULT_TARGET" in warning
    assert (gpus.exact("sm_90").name, gpus.exact("sm_90").arch) == ("sm_90", "sm_90")


@pytest.mark.parametrize(("machine", "warnings"), [("x86_64", 1), ("aarch64", 0)])
def test_a_gpu_with_an_arm_cpu_is_warned_of_on_another(warned, monkeypatch, machine, warnings):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    gpus.resolve("GH200"), gpus.resolve("H100")
    assert ["aarch64" in warning for warning in warned.messages] == [True] * warnings


@pytest.mark.parametrize(
    ("setting", "name"), [(None, "L4"), ("1", "H100"), ("1,0", "H100"), ("GPU-a1", "H100")]
)
def test_the_default_is_the_first_visible_card(cards, monkeypatch, setting, name):
    cards(L4, H100)
    if setting:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert gpus.default().name == name


@pytest.mark.parametrize("setting", ["", "-1", "1", "MIG-a0"])
def test_a_hidden_card_is_no_default_and_the_variable_is_named(cards, monkeypatch, setting):
    cards(H100)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert gpus.local_card() is None
    with pytest.raises(SetupError, match="CUDA_VISIBLE_DEVICES"):
        gpus.default()


def test_unlike_cards_are_numbered_as_the_driver_has_them(cards, tmp_path, monkeypatch):
    cards(L4, H100)
    build = ["g++", "-x", "c", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", "-"]
    subprocess.run(build, input=DRIVER, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    assert gpus.default().name == "H100"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert gpus.default().name == "L4"
    assert [each._device for each in gpu_connection.local_gpus(gpus.resolve("L4"))] == UUIDS[:1]


@pytest.mark.parametrize(
    ("card", "target", "name"),
    [
        (H100, "c", "cpu"),
        (H100, cuda("sm_80"), "sm_80"),
        (H100, cuda("sm_100"), "sm_100a"),
        (H100, cuda("sm_90"), "H100"),
        (H100, "cuda", "H100"),
        (L4, cuda("sm_80"), "L4"),
        (A40, cuda("sm_86"), "sm_86"),
    ],
)
def test_tilelangs_target_outranks_the_card(cards, monkeypatch, card, target, name):
    cards(card)
    monkeypatch.setenv("TILELANG_DEFAULT_TARGET", target)
    assert gpus.default().name == name


def test_labels_are_derived_as_ray_does():
    from ray._private.accelerators import amd_gpu, nvidia_gpu

    rays = nvidia_gpu.NvidiaGPUAcceleratorManager._gpu_name_to_accelerator_type
    shipped = [profile for profile in gpus.shipped() if profile.kind == "cuda"]
    for profile in shipped:
        assert rays(profile.properties["name"]) in profile.labels
    others = ["NVIDIA A40", "NVIDIA H100 NVL", "NVIDIA H20-3e", "NVIDIA RTX A6000", "Tesla V100-SXM2-16GB"]
    others += [
        "NVIDIA RTX 6000 Ada Generation",
        "Quadro RTX 8000",
        "NVIDIA GeForce RTX 3080 Ti",
        "NVIDIA Thor",
    ]
    for name in (*others, *(profile.properties["name"] for profile in shipped)):
        assert gpus.ray_labels(name) == (rays(name),)
    amd = set(amd_gpu.amd_product_dict.values())
    assert {label for label in amd if "MI300X" in label} == set(gpus.resolve("MI300X").labels)
    for name in ("MI210", "MI250X/MI250", "MI300A", "MI325X", "MI355X"):
        assert len(amd.intersection(gpus.ray_labels(f"AMD Instinct {name}"))) == 1


@pytest.mark.slow
def test_the_dump_of_an_unknown_card_fits_its_own_nodes(tmp_path):
    card = types.SimpleNamespace(name="NVIDIA A40", major=8, minor=6)
    (tmp_path / "card.toml").write_text(
        stock.python(
            f"""
            from types import SimpleNamespace as namespace
            import torch
            from tlpool.adapter.simulated_gpu import dump
            vars(torch.cuda).update(
                is_available=lambda: True, current_device=lambda: 0,
                get_device_properties=lambda *_: {card}, get_device_capability=lambda *_: (8, 6),
            )
            dump._attribute = lambda number: 0
            print(dump.dump().to_toml())
            """
        )
    )
    profile = gpus.resolve(tmp_path / "card.toml")
    assert profile.labels == ("A40",)
    assert placement.is_of_type(placement.Node("1", "own", "A40", 1), profile)


@pytest.mark.slow
def test_what_is_built_for_a_card_is_what_tilelang_asks_for_on_it(cache, monkeypatch):
    job = tlpool.Job(f"{stock.KERNELS}/forms.py:lazy", (1,))
    monkeypatch.delenv("TILELANG_DEFAULT_TARGET", raising=False)
    with tlpool.Pool(["sm_120", "T4", "A10G", "B300", "GB10"], cache) as pool:
        pool.warm(job).raise_for_failures()
    monkeypatch.setenv("TILELANG_DEFAULT_TARGET", cuda("sm_90"))
    with tlpool.Pool("sm_90", cache) as pool:
        assert pool.submit(job).result().artifacts[0].arch == "sm_90"
    stock.assert_hits(
        cache,
        """
        import forms
        pretend_h100()
        forms.lazy.compile(1)
        tilelang.env.TILELANG_DEFAULT_TARGET = "auto"
        for capability in [(12, 0), (7, 5), (8, 6), (10, 3), (12, 1)]:
            torch.cuda.get_device_capability = lambda *_: capability
            assert "sm_%d%d" % capability in str(forms.lazy.compile(1).target)
        """,
        arch="sm_90",
    )
