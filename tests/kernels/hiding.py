"""Jobs that ask for kernels where a job's own thread does not see them."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import threading
import time

import torch
from forms import lazy


def ask(n):
    lazy(n)


def in_other_processes():
    lazy(1)
    children = [multiprocessing.get_context("fork").Process(target=ask, args=[n]) for n in (2, 3)]
    for child in children:
        child.start()  # and not joined: Python does that at exit
    subprocess.run([sys.executable, "-c", "import forms; forms.lazy(4)"], cwd=os.path.dirname(__file__))
    threading.Timer(0.2, ask, [5]).start()
    if child := os.fork():
        os.waitpid(child, 0)
    else:
        lazy(6)  # and returns from the job


def leaves_a_fork():
    lazy(1)
    if not os.fork():
        time.sleep(600)


def catches(what):
    with contextlib.suppress(Exception):
        kernel = lazy(1)
        if what == "attribute":
            kernel.get_kernel_source()
        elif what == "value":
            kernel(torch.empty(1, device="meta")).sum().item()
        elif what == "nothing":
            assert not hasattr(kernel, "no_kernel_has_this")
        lazy(2)


def catches_in_a_fork():
    child = multiprocessing.get_context("fork").Process(target=catches, args=["attribute"])
    child.start()
