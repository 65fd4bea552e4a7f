"""Joining a Ray cluster, and reading its nodes. tlpool never starts one."""

import contextlib
import importlib.util
import logging
import os
import signal
import socket
import threading
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import psutil
import ray

from tlpool.errors import SetupError
from tlpool.fleet.placement import Node
from tlpool.fleet.ray import code_version

ACCELERATOR_LABEL = "ray.io/accelerator-type"
NODE_LABEL = "ray.io/node-id"
START_SECONDS = 120  # for Ray to start a Python process
_CONNECT_SECONDS = 5
_CLIENT_SCHEME = "ray://"
_HEAD_RESOURCE = "node:__internal_head__"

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
            current = _current_address(address.lower().startswith(_CLIENT_SCHEME))
            if not _same_head(address, current):
                raise SetupError(
                    f"This process has already joined the Ray cluster at {current}, not {address}."
                )
        _users += 1
    try:
        if is_client():
            _require_same_code_on_head()
        yield
    finally:
        with _lock:
            _users -= 1
            if _ours and not _users:
                _ours = False
                ray.shutdown()


def require() -> None:
    """Call before using Ray: after a shutdown, any call would start a new cluster."""
    if not is_open():
        raise SetupError("Ray was shut down, or the connection to it was lost, while the pool was open.")


def is_open() -> bool:
    """Ray Client may still count as initialized once it has given up reconnecting, or raise when asked."""
    client = ray.util.client.ray.get_context().client_worker
    if client is not None:
        return not client.data_client._in_shutdown
    return bool(ray.is_initialized())


def is_client() -> bool:
    """Whether this process is outside the cluster, and reaches it through Ray Client."""
    return bool(ray.util.client.ray.is_connected())


def nodes() -> list[Node]:
    require()
    return [_node(row) for row in ray.nodes() if row["Alive"]]


def head() -> Node:
    return next(_node(row) for row in ray.nodes() if row["Alive"] and _HEAD_RESOURCE in row["Resources"])


def selector(node: Node) -> dict[str, str]:
    return {NODE_LABEL: node.id, **({ACCELERATOR_LABEL: node.label} if node.label else {})}


def _node(row: Mapping[str, Any]) -> Node:
    return Node(
        id=row["NodeID"],
        name=f"{row['NodeID'][:8]} ({row['NodeManagerHostname']})",
        label=row["Labels"].get(ACCELERATOR_LABEL),
        cores=int(row["Resources"].get("CPU", 0)),
    )


def _require_same_code_on_head() -> None:
    """Ray Client's server there loads each actor's class, and all that is sent to one."""
    node = head()
    task = ray.remote(code_version.probe).options(num_cpus=0, max_retries=0, label_selector=selector(node))
    try:
        problem = code_version.difference(*ray.get(task.remote(None), timeout=START_SECONDS))
    except ImportError:
        problem = code_version.NOT_INSTALLED
    except (ray.exceptions.RayError, ConnectionError) as error:
        problem = f"Ray reported {type(error).__name__}"
    if problem:
        raise SetupError(f"The head {node.name} cannot serve a ray:// address: {problem}.")


def _current_address(of_client_server: bool) -> str:
    if of_client_server and is_client():
        return f"{_CLIENT_SCHEME}{ray.util.client.ray.get_context().client_worker._conn_str}"
    return str(ray.get_runtime_context().gcs_address)


def _split(address: str) -> tuple[str, str]:
    host, _, port = address.lower().removeprefix(_CLIENT_SCHEME).removesuffix("/").rpartition(":")
    return host.strip("[]"), port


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
    if address.lower().startswith(("http://", "https://")):
        raise SetupError(
            f"{address!r} is a cluster's dashboard. Use `ray job submit -- tlpool ...` with it, "
            f"or give ray://HOST:10001.{origin}"
        )
    if address != "auto" and (not host or not port.isdigit() or "://" in host):
        raise SetupError(
            f"{address!r} is not a cluster's address. Give the head's HOST:PORT or 'auto' on its nodes, "
            f"and ray://HOST:10001 elsewhere.{origin}"
        )
    needs = "the same Ray and Python versions and the cluster's token"
    advice = f"Run tlpool on one of its nodes or give a ray:// address, with {needs}."
    if address.lower().startswith(_CLIENT_SCHEME):
        address = address.lower().removesuffix("/")
        advice = f"It needs ray[client] on the head, and {needs} here."
        if not importlib.util.find_spec("grpc"):
            raise SetupError(
                f"The cluster at {address} needs Ray Client. "
                f"Run `pip install 'ray[client]=={ray.__version__}'`.{origin}"
            )
        warnings.filterwarnings("ignore", "More than 10MB of messages")  # any long sweep sends that much
        for part in ("dataclient", "logsclient"):  # each would print its own account of a lost connection
            logging.getLogger(f"ray.util.client.{part}").disabled = True
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        if address != "auto":  # Ray itself would retry for minutes
            socket.create_connection((host, int(port)), _CONNECT_SECONDS).close()
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        raise SetupError(
            f"Cannot join the Ray cluster at {address}: {str(error).strip().rstrip('.')}. {advice}{origin}"
        ) from None
    if threading.current_thread() is threading.main_thread() and on_terminate is not None:
        signal.signal(signal.SIGTERM, on_terminate)  # Ray has put its own handler there
