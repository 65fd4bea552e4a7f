import functools
import os

import pytest

from tlpool.cache import patience
from tlpool.compiler import toolchain

_describe_once = functools.cache(toolchain.describe)


@pytest.fixture
def no_waiting(monkeypatch):
    monkeypatch.setattr(patience, "PAUSES", (0.001,) * 3)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(toolchain, "describe", _describe_once)
