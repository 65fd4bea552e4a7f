"""Workers on a Ray cluster. Ray places them, reserves their cores and carries their messages."""

import os
import sys

from tlpool.errors import SetupError

if "ray" not in sys.modules:
    # Under `uv run`, Ray would upload the working directory and start its workers through uv.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    # Otherwise any call that is made after a shutdown would start a cluster.
    os.environ.setdefault("RAY_ENABLE_AUTO_CONNECT", "0")

try:
    import ray  # noqa: F401
except ImportError as error:
    _hint = " RAY_ADDRESS is set: unset it to build on this machine." if os.environ.get("RAY_ADDRESS") else ""
    raise SetupError(
        f"A cluster needs Ray, which cannot be imported here: {error}. "
        f"Install the cluster's version of it, as in `pip install ray==2.61.0`.{_hint}"
    ) from None
