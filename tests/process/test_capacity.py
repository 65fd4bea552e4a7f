import types

import pytest

from tlpool.process import capacity

GIB = 1 << 30


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        ("0::/", {}, 64),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 64),
        ("0::/pod/box", {"pod/cpu.max": "250000 100000", "pod/box/cpu.max": "max 100000"}, 3),
        ("0::/", {"memory.max": str(8 * GIB), "memory.stat": f"anon {2 * GIB}\nfile {5 * GIB}"}, 5),
        ("0::/", {"memory.max": str(GIB), "memory.stat": "anon 0"}, 1),
        (
            "4:cpu,cpuacct:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_pod_uses_its_share_and_not_the_hosts(tmp_path, monkeypatch, own, files, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(
        "psutil.virtual_memory", lambda: types.SimpleNamespace(total=512 * GIB, available=512 * GIB)
    )
    for name, text in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert capacity.default_cores(tmp_path, tmp_path / "own") == cores
