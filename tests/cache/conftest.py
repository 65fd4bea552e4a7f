import functools
import os

import pytest

from tlpool.adapter import toolchain
from tlpool.core import retry

_describe_once = functools.cache(toolchain.describe)


@pytest.fixture
def no_waiting(monkeypatch):
    monkeypatch.setattr(retry, "CACHE_PAUSES", (0.001,) * 3)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(toolchain, "describe", _describe_once)
