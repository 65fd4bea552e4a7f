"""Tests that need a package which this machine lacks."""

import pytest

pytest.skip("needs a package", allow_module_level=True)
