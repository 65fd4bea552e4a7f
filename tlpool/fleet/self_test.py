"""The job that tells a broken machine from a broken kernel."""

from tlpool.adapter.user_code import pickling
from tlpool.core.gpus import Profile
from tlpool.core.messages import Call, JobEnvironment, Origin
from tlpool.jobs import Job

KERNEL = "tlpool.adapter.own_kernels:tiny"


def call(profile: Profile) -> Call:
    return Call(
        JobEnvironment(profile, {}),
        Origin(KERNEL.partition(":")[0], None, ()),
        pickling.dumps(Job(KERNEL)).parts,
    )
