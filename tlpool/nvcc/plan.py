"""What lowering leaves to do."""

import msgspec

from tlpool.core.messages import Entry
from tlpool.core.request import Usage
from tlpool.nvcc.command import DeviceBuild
from tlpool.nvcc.host import HostBuild


class Plan(msgspec.Struct, frozen=True):
    """Without `device` and `host`, the entries are finished. With them, they hold placeholders."""

    entries: tuple[Entry, ...]
    usage: Usage
    device: DeviceBuild | None
    host: HostBuild | None
