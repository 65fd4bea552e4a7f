"""The steps that carry a case or a kernel from the caller to a GPU process."""

import contextlib
import math
from typing import Any

from tlpool.adapter.user_code import pickling
from tlpool.cache import entries, notes
from tlpool.cache.store import Cache
from tlpool.core.measurement import MAX_TENSOR_BYTES, JobWithTensors, Load, OpenCase, TensorData
from tlpool.core.messages import Call, Code, Entry
from tlpool.dispatch.calls import Packer
from tlpool.errors import SetupError
from tlpool.jobs import Job
from tlpool.results import Artifact
from tlpool.tune.spec import TuneSpec


def load(cache: Cache, artifact: Artifact) -> Load:
    path, note = artifact.path, notes.read(cache, artifact.key or "")
    if note is None or path is None or not path.is_dir():
        raise SetupError(f"The cache {cache.root} was cleared during the sweep. Run it again.")
    return Load(note.request, Entry(note.request.entry, entries.read(path.parent, path.name).files))


def open_case(packer: Packer, tune_spec: TuneSpec) -> OpenCase:
    code: dict[str, Code] = {}
    tensors: list[Any] = []

    def pack(job: Job) -> Call:
        call, shipped = packer.pack(JobWithTensors.of(job, tensors))
        code.update({shipped.digest: shipped} if shipped else {})
        return call

    reference, inputs = (pack(each) if each else None for each in (tune_spec.reference, tune_spec.inputs))
    hints = pack(tune_spec.hints) if isinstance(tune_spec.hints, Job) else None
    needed = len(tensors)
    job = pack(tune_spec.job)
    data = _data_of(tensors[:needed], tensors[needed:])
    return OpenCase(job, reference, inputs, tuple(code.values()), tune_spec.rtol, tune_spec.atol, data, hints)


def _data_of(needed: list[Any], others: list[Any]) -> tuple[TensorData | None, ...]:
    """The others are the job's. Only its `@autotune` call could want their data, so they go if they fit."""
    size = sum(map(pickling.tensor_bytes, needed))
    if size > MAX_TENSOR_BYTES:
        raise SetupError(
            f"The inputs and the reference hold {math.ceil(size / (1 << 20)):,} MiB of tensors, and the "
            f"limit is {MAX_TENSOR_BYTES >> 20} MiB. Make or load large tensors inside the function."
        )
    try:
        data: list[TensorData | None] = [pickling.tensor_data(tensor) for tensor in needed]
    except Exception as error:
        raise SetupError(f"A tensor of the inputs or the reference cannot be sent: {error}") from error
    for tensor in others:
        data.append(None)
        if size + pickling.tensor_bytes(tensor) <= MAX_TENSOR_BYTES:
            with contextlib.suppress(Exception):  # the GPU process says so if it needs this one
                data[-1] = pickling.tensor_data(tensor)
                size += pickling.tensor_bytes(tensor)
    return tuple(data)
