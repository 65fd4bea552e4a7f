"""Where no tmpfs can be mounted: while a flag file exists, Python cannot write to the scratch folder."""

import errno
import os
import sys

_FLAG, _SCRATCH = os.environ["FAULTS_FULL_FLAG"], os.environ["FAULTS_SCRATCH"]


def _refuse(event, args):
    writes = event == "os.mkdir" or (event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR))
    if writes and str(args[0]).startswith(_SCRATCH) and os.path.exists(_FLAG):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(args[0]))


sys.addaudithook(_refuse)
