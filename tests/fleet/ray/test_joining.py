"""Addresses, and a machine with no Ray. Nothing here looks up or reaches an outside name."""

import socket
import subprocess
import sys

import pytest

import tlpool
from tests.support import commands, loopback, stock

SWEEP = stock.ROOT / "configs" / "sample.toml"
NO_RAY = "import sys; sys.modules['ray'] = None; from tlpool.cli import main; main()"


@pytest.mark.parametrize(
    ("words", "settings", "advice"),
    [
        (["warm", SWEEP, "--address", "auto"], {}, "pip install ray"),
        (["doctor"], {"RAY_ADDRESS": "auto"}, "RAY_ADDRESS"),
    ],
)
def test_a_cluster_without_ray_is_refused_with_advice(words, settings, advice):
    done = subprocess.run(
        [sys.executable, "-c", NO_RAY, *words],
        env=commands.environment(**settings),
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
    assert advice in done.stderr


@pytest.mark.parametrize("flag", [None, "auto"])
@pytest.mark.parametrize("variable", ["http://{}", "ray://{}", "{}", "local"])
def test_a_bad_address_from_the_variable_names_it_and_never_reaches_ray(variable, flag, cache, monkeypatch):
    import ray

    monkeypatch.setattr(ray, "init", lambda **_: pytest.fail("Ray would have obeyed the variable"))
    with loopback.closed_port() as closed, pytest.raises(tlpool.SetupError, match="RAY_ADDRESS: unset it"):
        monkeypatch.setenv("RAY_ADDRESS", variable.format(closed))
        tlpool.Pool("H100", cache, flag)


@pytest.mark.parametrize(
    ("address", "advice"),
    [
        ("local", "not a cluster's address"),
        ("ray://127.0.0.1", "ray://HOST:10001"),
        ("{}", "Cannot join"),
        ("http://{}", "ray job submit"),
        ("RAY://{}/", r"pip install 'ray\[client\]=="),
    ],
)
def test_an_address_that_cannot_be_used_is_refused_with_advice(address, advice, cache, monkeypatch):
    import ray

    monkeypatch.setattr(ray, "init", lambda **_: pytest.fail("Ray might have started a cluster"))
    monkeypatch.setitem(sys.modules, "grpc", None)
    with loopback.closed_port() as closed, pytest.raises(tlpool.SetupError, match=advice):
        tlpool.Pool("H100", cache, address.format(closed))


@pytest.mark.parametrize(
    ("address", "current", "same"),
    [
        ("cluster-a:6379", "cluster-b:6379", False),
        ("cluster-a:6379", "203.0.113.2:6379", False),
        ("cluster-b:6379", "203.0.113.2:6379", True),
        ("cluster-b:6380", "203.0.113.2:6379", False),
        ("unknown:6379", "203.0.113.2:6379", False),
        ("localhost:6379", "203.0.113.2:6379", False),
        ("localhost:6379", "127.0.0.1:6379", True),
        ("RAY://cluster-b:10001/", "ray://203.0.113.2:10001", True),
        ("ray://cluster-a:10001", "ray://cluster-b:10001", False),
    ],
)
def test_heads_are_told_apart_by_host(monkeypatch, address, current, same):
    from tlpool.fleet.ray import cluster

    def look_up(host, _port):
        number = {"cluster-a": "203.0.113.1", "cluster-b": "203.0.113.2"}.get(host, host)
        if not number[0].isdigit():
            raise socket.gaierror
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (number, 0))]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    assert cluster._same_head(address, current) == same


@pytest.mark.slow
def test_a_second_pool_cannot_name_another_host_with_the_same_port(cache):
    with loopback.cluster() as cluster:
        cluster.add()
        port = cluster.address.rpartition(":")[2]
        with tlpool.Pool("H100", cache, cluster.address):
            tlpool.Pool("H100", cache, f"localhost:{port}").close()
            with pytest.raises(tlpool.SetupError, match="already joined"):
                tlpool.Pool("H100", cache, f"127.0.0.2:{port}").close()
