"""A real Ray cluster that opens no connection and no listener outside loopback.

A default head contacts cloud metadata addresses, so tests and benchmarks start Ray only here.
"""

import contextlib
import ipaddress
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import venv
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import psutil

# Ray reads these when it is imported, in every process that starts or joins a cluster.
os.environ.update(
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
    RAY_ENABLE_AUTO_CONNECT="0",
    RAY_AUTH_MODE="token",
    RAY_AUTH_TOKEN=os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
)
for name in (  # each names an address that Ray would contact
    "RAY_ADDRESS",
    "RAY_API_SERVER_ADDRESS",
    "RAY_DASHBOARD_AGGREGATOR_AGENT_EVENTS_EXPORT_ADDR",
    "TPU_DEVICE_PLUGIN_ADDR",
):
    os.environ.pop(name, None)

HOST = "127.0.0.1"
# What ray[client] and ray[default] add. It is on the path only where a test needs it.
EXTRAS = Path(sys.prefix, "ray-extras")
_PACKAGE = Path(__file__).parents[2] / "tlpool"
# Covers the other nodes' homes, and the folders before `--`, with empty ones.
_HIDE = """
home=$PWD
mount -t tmpfs none "${home%/*}" && mkdir "$home" && mount --no-canonicalize --bind . "$home" || exit
while [ "$1" != -- ]; do mount -t tmpfs none "$1" || exit; shift; done
shift; cd "$home" && exec "$@"
"""
# Ray's own way to find a free port for each client binds it on every interface for a moment.
_CLIENT_SERVER = """
import socket
from ray.util.client.server import proxier, server

def free_port(*_):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]

assert proxier.ProxyManager._get_unused_port
proxier.ProxyManager._get_unused_port = free_port
server.main()
"""
_UNSHARE = ("unshare", "--mount", "--map-root-user")


def can_hide():
    return bool(shutil.which("unshare")) and not subprocess.run([*_UNSHARE, "true"]).returncode


@contextlib.contextmanager
def closed_port():
    """An address that is ours, and that refuses connections."""
    with socket.socket() as held:
        held.bind((HOST, 0))
        yield f"{HOST}:{held.getsockname()[1]}"


def _free_port():
    with closed_port() as address:
        return int(address.rpartition(":")[2])


@dataclass
class Node:
    id: str
    cache: Path
    handle: object

    def processes(self):
        """Ray's processes on this node, and all that they started."""
        roots = [
            psutil.Process(info.process.pid) for infos in self.handle.all_processes.values() for info in infos
        ]
        return [process for root in roots for process in (root, *root.children(recursive=True))]


class Loopback:
    def __init__(self, cluster, folder, stack):
        self._cluster = cluster
        self._homes = Path(folder, "homes")
        self._homes.mkdir()
        self._stack = stack

    @property
    def address(self):
        return self._cluster.address

    def add(self, label=None, cores=1, env=None, home=None, **options):
        """A node with a cache and a working folder of its own. The first is the head."""
        home = home or Path(tempfile.mkdtemp(dir=self._homes))
        settings = {"TILELANG_CACHE_DIR": str(home / "cache"), **(env or {})}
        with mock.patch.dict(os.environ, settings), contextlib.chdir(home):
            handle = self._cluster.add_node(
                num_cpus=cores,
                labels={"ray.io/accelerator-type": label} if label else {},
                include_dashboard=False,
                object_store_memory=100 << 20,
                **options,
            )
        assert ipaddress.ip_address(handle.node_ip_address).is_loopback
        return Node(handle.node_id, home / "cache", handle)

    def add_apart(self, hidden, label=None, cores=1, env=None, edit=None, **options):
        """A node with its own Python environment and tlpool, which `edit` may change.

        It cannot see the `hidden` folders, the tested tlpool, or other nodes' homes.
        """
        from ray._private import services

        home = Path(tempfile.mkdtemp(dir=self._homes))
        venv.create(home / "venv", symlinks=True)
        (site,) = home.glob("venv/lib/*/site-packages")
        (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
        shutil.copytree(_PACKAGE, site / "tlpool")
        if edit:
            edit(site / "tlpool")
        start = services.start_ray_process

        def start_hidden(command, *rest, **more):
            unpacked = self._homes.parent.glob("ray/session_2*/runtime_resources")  # a job's working folder
            hide = [*_UNSHARE, "sh", "-c", _HIDE, "sh", *map(str, [_PACKAGE, *hidden, *unpacked]), "--"]
            if "ray.util.client.server" in command:
                flags = command[command.index("ray.util.client.server") + 1 :]
                command = [command[0], "-c", _CLIENT_SERVER, *flags]
            return start([*hide, *command], *rest, **more)

        settings = {"PYTHONPATH": "", "HOME": str(home), "PWD": str(home), **(env or {})}
        with (
            mock.patch.object(services, "start_ray_process", start_hidden),
            mock.patch.object(sys, "executable", str(home / "venv" / "bin" / "python")),
        ):
            return self.add(label, cores, settings, home, **options)

    def add_serving_head(self, hidden):
        """A head with no cores that serves Ray Client at `client_address`, and jobs at `jobs_address`.

        Its agent and its client server listen at the node's own address, which is loopback here.
        """
        port = _free_port()
        with (  # Ray looks for its extras in this process, and only the node's processes need them
            mock.patch("ray._private.utils.get_dashboard_dependency_error", lambda: None),
            mock.patch("ray._private.parameter.get_ray_client_dependency_error", lambda: None),
        ):
            options = {"ray_client_server_port": port, "dashboard_agent_listen_port": 0}
            # The client server forks for each client, and gRPC's fork handlers kill some (Ray issue 63202).
            env = {"PYTHONPATH": str(EXTRAS), "GRPC_ENABLE_FORK_SUPPORT": "0"}
            head = self.add_apart(hidden, cores=0, env=env, **options)
        self.client_address = f"ray://{HOST}:{port}"
        self.jobs_address = f"http://{HOST}:{self._start_job_server(head.handle)}"
        return head

    def _start_job_server(self, node):
        """Only what jobs need of the dashboard. Its usage statistics ask cloud metadata even when off."""
        import ray

        flags = {
            "modules-to-load": "JobHead,NodeHead",
            "host": HOST,
            "port": (port := _free_port()),
            "node-ip-address": HOST,
            "gcs-address": node.gcs_address,
            "cluster-id-hex": node.cluster_id.hex(),
            "temp-dir": node.get_temp_dir_path(),
            "session-dir": node.get_session_dir_path(),
            "log-dir": node.get_logs_dir_path(),
        }
        server = subprocess.Popen(
            [sys.executable, Path(ray.__file__).with_name("dashboard") / "dashboard.py"]
            + [f"--{name}={value}" for name, value in flags.items()],
            env={**os.environ, "PYTHONPATH": str(EXTRAS), "DASHBOARD_METRIC_PORT": "0"},
            start_new_session=True,
        )
        self._stack.callback(server.wait)
        self._stack.callback(os.killpg, server.pid, signal.SIGKILL)
        return port

    def state(self):
        """What an autoscaler would read: the nodes, and the demand that they cannot meet."""
        from ray._raylet import GcsClient
        from ray.autoscaler.v2.sdk import get_cluster_resource_state

        return get_cluster_resource_state(GcsClient(self.address))

    def remove(self, node):
        self._cluster.remove_node(node.handle, allow_graceful=False)


@contextlib.contextmanager
def cluster():
    folder = tempfile.mkdtemp(prefix="ray", dir="/tmp")  # socket paths are short, so this must be
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        stack.enter_context(mock.patch.dict(os.environ, RAY_TMPDIR=folder))

        from ray._private import node, ray_constants
        from ray.cluster_utils import Cluster

        assert not ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported before this module"
        for service in ("start_api_server", "start_monitor", "start_log_monitor"):
            assert hasattr(node.Node, service), f"Ray has no {service}: check again what a head contacts"
            stack.enter_context(mock.patch.object(node.Node, service, lambda *_, **__: None))
        nodes = Cluster()
        stack.callback(nodes.shutdown)
        yield Loopback(nodes, folder, stack)
