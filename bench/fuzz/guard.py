"""Keeps a mutated input from reaching anything outside the working folder. It cannot be taken off again."""

import errno
import os
import sys

from bench.fuzz.parser import HERE

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Python's audit events that change files, with how many of their first arguments are paths.
_CHANGES = {
    **dict.fromkeys(["os.mkdir", "os.remove", "os.rmdir", "os.chmod", "os.utime", "shutil.rmtree"], 1),
    **dict.fromkeys(["os.rename", "os.link"], 2),
}
_FORBIDDEN = {
    *("socket.connect", "socket.getaddrinfo", "subprocess.Popen", "os.system", "os.exec", "os.posix_spawn"),
    *("os.symlink", "ctypes.dlopen", "pickle.find_class"),
}

stopped: list[str] = []  # noted, since the parser may swallow the error


def install() -> None:
    sys.dont_write_bytecode = True
    home = os.getcwd()

    def watch(event: str, arguments: tuple) -> None:
        if event == "open":
            paths = arguments[: bool(arguments[2] & _WRITING)]
        elif event in _CHANGES:
            paths = arguments[: _CHANGES[event]]
        elif event in _FORBIDDEN:
            stop(event)
        else:
            return
        for path in (os.fsdecode(each) for each in paths if not isinstance(each, int)):
            whole = os.path.normpath(os.path.join(home, path.replace(f"{HERE}/", f"{home}/", 1)))
            if not f"{whole}/".startswith(f"{home}/"):
                stop(f"{event} of {path[:200]!a}")

    def stop(what: str) -> None:
        stopped.append(what)
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    sys.addaudithook(watch)
