"""Joining a Ray cluster, and reading its nodes. tlpool never starts one."""

import contextlib
import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator

import psutil
import ray

from tlpool.errors import SetupError
from tlpool.fleet.placement import Node

ACCELERATOR_LABEL = "ray.io/accelerator-type"
NODE_LABEL = "ray.io/node-id"
_CONNECT_SECONDS = 5

_lock = threading.Lock()
_users = 0
_ours = False  # whether tlpool, and not the caller, initialised Ray


@contextlib.contextmanager
def joined(address: str | None) -> Iterator[None]:
    global _users, _ours
    with _lock:
        if not ray.is_initialized():
            _join(address)
            _ours = True
        elif address and address != "auto":
            current = str(ray.get_runtime_context().gcs_address)
            if not _same_head(address, current):
                raise SetupError(
                    f"This process has already joined the Ray cluster at {current}, not {address}."
                )
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if _ours and not _users:
                _ours = False
                ray.shutdown()


def require() -> None:
    """Call before using Ray: after a shutdown, any call would start a new cluster."""
    if not ray.is_initialized():
        raise SetupError("Ray was shut down while the pool was open.")


def nodes() -> list[Node]:
    require()
    return [
        Node(
            id=node["NodeID"],
            name=f"{node['NodeID'][:8]} ({node['NodeManagerHostname']})",
            label=node["Labels"].get(ACCELERATOR_LABEL),
            cores=int(node["Resources"].get("CPU", 0)),
        )
        for node in ray.nodes()
        if node["Alive"]
    ]


def selector(node: Node) -> dict[str, str]:
    return {NODE_LABEL: node.id, **({ACCELERATOR_LABEL: node.label} if node.label else {})}


def _split(address: str) -> tuple[str, str]:
    host, _, port = address.rpartition(":")
    return host.strip("[]").lower(), port


def _same_head(address: str, current: str) -> bool:
    """Nearly every head has port 6379, so the host decides. Ray may have put a number for its name."""
    (host, port), (current_host, current_port) = _split(address), _split(current)
    if port != current_port or host == current_host:
        return port == current_port
    if host in ("localhost", "127.0.0.1", "::1", socket.gethostname().lower()):
        numbers = {each.address for card in psutil.net_if_addrs().values() for each in card}
    else:
        numbers = _numbers_of(host)
    return not numbers.isdisjoint(_numbers_of(current_host))


def _numbers_of(host: str) -> set[str]:
    try:
        return {str(found[4][0]) for found in socket.getaddrinfo(host, None)}
    except (OSError, UnicodeError):
        return set()


def _join(given: str | None) -> None:
    # Ray reads the variable for "auto" too, and would start a cluster if it said "local".
    variable = os.environ.get("RAY_ADDRESS") if given in (None, "", "auto") else None
    address = variable or given or "auto"
    origin = " That address is from RAY_ADDRESS: unset it to build on this machine." if variable else ""
    host, port = _split(address)
    if address != "auto" and (not host or not port.isdigit() or "://" in host):
        raise SetupError(
            f"{address!r} is not a cluster's address. Give the head's HOST:PORT, or 'auto'.{origin}"
        )
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        if address != "auto":  # Ray itself would retry for minutes
            socket.create_connection((host, int(port)), _CONNECT_SECONDS).close()
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        raise SetupError(
            f"Cannot join the Ray cluster at {address}: {str(error).strip().rstrip('.')}. "
            "Run tlpool on one of its nodes, with the same Ray and Python versions and the cluster's token."
            + origin
        ) from None
    if threading.current_thread() is threading.main_thread() and on_terminate is not None:
        signal.signal(signal.SIGTERM, on_terminate)  # Ray has put its own handler there
