"""A real S3 server, seaweedfs, with every port on loopback and telemetry off; and a faulty way to it."""

import asyncio
import contextlib
import json
import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from pathlib import Path

import psutil

WEED = Path(sys.prefix, "seaweedfs", "bin", "weed")
MISSING = "needs seaweedfs: install micromamba, remove .venv/.installed-dev, and run `scripts/setup dev`"
BUCKET = "kernels"
HOST = "127.0.0.1"


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def without_credentials(env):
    """The developer's own must never be used."""
    theirs = re.compile(r"(AWS|GOOGLE|TLPOOL_REMOTE)(_\w+)?|(?i:\w+_proxy)")
    return {name: value for name, value in env.items() if not theirs.fullmatch(name)}


class S3:
    def __init__(self, port):
        self.port = port
        self.keys = {
            user: (f"{user}{secrets.token_hex(6)}", secrets.token_hex(20)) for user in ("writer", "reader")
        }

    def url(self):
        """A new, empty remote."""
        return f"s3://{BUCKET}/{secrets.token_hex(6)}"

    def variables(self, user="writer", port=None):
        endpoint = f"http://{HOST}:{port or self.port}"
        return {
            "AWS_ACCESS_KEY_ID": self.keys[user][0],
            "AWS_SECRET_ACCESS_KEY": self.keys[user][1],
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_METADATA_ENDPOINT": endpoint,  # should that switch ever fail
        }

    def store(self, url):
        """For looking at a remote, or damaging it, behind tlpool's back."""
        from obstore.store import S3Store

        config = {name.lower(): value for name, value in self.variables().items() if "DISABLED" not in name}
        return S3Store.from_url(url, config=config, client_options={"allow_http": True})


@contextlib.contextmanager
def server():
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    s3 = S3(ports["s3.port"])
    rights = {"writer": ["Read", "List", "Write"], "reader": ["Read", "List"]}
    users = [
        {"name": user, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": rights[user]}
        for user, (key, secret) in s3.keys.items()
    ]
    with tempfile.TemporaryDirectory(prefix="s3-", dir="/tmp") as folder:  # a socket's path must be short
        Path(folder, "users.json").write_text(json.dumps({"identities": users}))
        flags = ports | {
            "ip": HOST,
            "ip.bind": HOST,
            "master.telemetry": "false",
            "master.peers": "none",
            "dir": folder,
            "master.volumeSizeLimitMB": 256,
            "volume.max": 64,
            "volume.minFreeSpace": "1GiB",
            "filer": "true",
            "filer.localSocket": f"{folder}/filer.sock",
            "s3": "true",
            "s3.config": f"{folder}/users.json",
            "s3.localSocket": f"{folder}/s3.sock",
            "s3.port.iceberg": 0,
        }
        command = [
            WEED,
            f"-logdir={folder}",
            "server",
            *(f"-{name}={value}" for name, value in flags.items()),
        ]
        with open(f"{folder}/log", "w+") as log:
            env = without_credentials(os.environ) | {"HOME": folder, "TMPDIR": folder}
            process = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
            try:
                _await_bucket(s3, ports["filer.port"], process, log)
                assert {each.laddr.ip for each in psutil.Process(process.pid).net_connections()} == {HOST}
                yield s3
            finally:
                process.kill()
                process.wait()
                for port in ports.values():  # no flag moves these
                    for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                        leftover.unlink()


def _await_bucket(s3, filer_port, process, log):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + 120
    for port in (filer_port, s3.port):
        while True:
            with contextlib.suppress(OSError), socket.create_connection((HOST, port)):
                break
            assert process.poll() is None and time.monotonic() < deadline, Path(log.name).read_text()[-3000:]
            time.sleep(0.1)
    direct.open(
        urllib.request.Request(f"http://{HOST}:{filer_port}/buckets/{BUCKET}/", method="POST")
    ).close()
    for name in ("first", "second"):  # the second write waits until the server is 15 s old
        s3.store(f"s3://{BUCKET}").put(name, b"ready")


class Proxy:
    """Passes requests on to a port. `fault` is given each one's method and path, and names what befalls it.

    A fault is "503", "hang" or "drop"; "cut" or "alter" of the reply; or "stall" of an upload, halfway.
    """

    def __init__(self, port, delay=0.0):
        self.fault = lambda method, path: None
        self.delay = delay
        self.seen = []
        self._upstream = port
        self._tasks = set()
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(asyncio.start_server(self._serve, HOST, 0, backlog=1024))
        self.port = self._server.sockets[0].getsockname()[1]
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        async def end():
            self._server.close()
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(end(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _serve(self, reader, writer):
        self._tasks.add(asyncio.current_task())
        with contextlib.suppress(OSError, EOFError, asyncio.CancelledError), contextlib.closing(writer):
            replies, upstream = await asyncio.open_connection(HOST, self._upstream, limit=1 << 24)
            with contextlib.closing(upstream):
                while await self._relay(reader, writer, replies, upstream):
                    pass

    async def _relay(self, reader, writer, replies, upstream):
        head, body = await _message(reader)
        method, path, _ = head.decode().split(" ", 2)
        self.seen.append((method, path))
        fault = self.fault(method, path)
        await asyncio.sleep(self.delay)
        if fault == "503":
            writer.write(b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\n\r\n")
            return True
        if fault in ("hang", "stall", "drop"):
            upstream.write((head + body[: len(body) // 2]) * (fault == "stall"))
            if fault != "drop":
                await reader.read()  # until the client gives up, or dies
            return False
        upstream.write(head + body)
        head, body = await _message(replies)
        middle = len(body) // 2
        if fault == "alter" and body:
            body = body[:middle] + bytes([body[middle] ^ 1]) + body[middle + 1 :]
        writer.write(head + (body[:middle] if fault == "cut" else body))
        return fault != "cut"


async def _message(reader):
    head = await reader.readuntil(b"\r\n\r\n")
    if re.search(rb"(?i)\ntransfer-encoding: chunked", head):
        return head, await reader.readuntil(b"\r\n0\r\n\r\n")
    length = re.search(rb"(?i)\ncontent-length: (\d+)", head)
    return head, await reader.readexactly(int(length[1]) if length else 0)
