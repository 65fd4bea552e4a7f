"""The work of a GPU process: on the real card, with no profile, and with TileLang left as it is."""

import contextlib
import ctypes
import hashlib
import os
import platform
import re
import socket
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import tilelang
import torch

from tlpool.adapter import environment, keys
from tlpool.adapter.benchmark import comparison, hints, timing, tuner_call, workload
from tlpool.adapter.simulated_gpu import device
from tlpool.adapter.user_code import elaborate, fingerprint, pickling
from tlpool.core import measurement
from tlpool.core.measurement import Card, CaseOpened, Exported, Loaded, Measurement
from tlpool.core.messages import Call, JobEnvironment
from tlpool.jobs import Job
from tlpool.results import TrialStatus

FIRST_LAUNCHES = 3
MAX_TIMING_MS = 100  # a slow kernel gets fewer launches
_NOT_INITIALIZED = 3  # CUDA_ERROR_NOT_INITIALIZED


def can_fork() -> bool:
    """False if an import has started the CUDA driver, which a forked child could then not use."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return True
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == _NOT_INITIALIZED)


class Bench:
    def __init__(
        self, context: JobEnvironment, scratch: Path, module_of: Callable[[Call], ModuleType | None]
    ) -> None:
        self._scratch = scratch
        self._module_of = module_of
        self._device = "cpu" if context.profile.kind == "c" else "cuda"
        self._kernels: dict[str, Any] = {}
        self._likely: Any = None  # the job's kernel with no config, whose inputs the others likely share
        self._tuner: tuner_call.TunerCall | None = None
        self._recipe = workload.Recipe({}, None, None, comparison.Tolerance())
        self._workload: tuple[str, workload.Workload] | None = None
        environment.adopt(context.env)
        # The target is part of the tuner's key, so it must be what the user's own call will see.
        default = tilelang.env.get_default_target()
        if default == "auto" or not device.suits(default, context.profile):
            os.environ["TILELANG_DEFAULT_TARGET"] = "c" if self._device == "cpu" else "auto"

    def card(self) -> Card:
        node = socket.gethostname()
        if self._device == "cpu":
            model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
            return Card((model and model[1]) or platform.machine(), "cpu", platform.release(), node)
        if not torch.cuda.is_available():
            raise RuntimeError(f"torch {torch.__version__} sees no GPU on {node}.")
        torch.zeros(1, device="cuda")  # makes the context, while the first kernels are still being built
        card = torch.cuda.get_device_properties(0)
        limits = {
            name: value for name in device.PROPERTIES if type(value := getattr(card, name, None)) is int
        }
        arch = str(device.resolve_target("auto").attrs["arch"])
        return Card(card.name, arch, _driver_version(), node, limits)

    def is_alive(self) -> bool:
        """After a device fault, every call fails."""
        try:
            self._synchronize()
        except Exception:
            return False
        return True

    def open(self, step: measurement.OpenCase) -> CaseOpened:
        self._likely = self._workload = self._tuner = None
        filled: dict[int, bytes] = {}

        def fill(index: int, meta: Any) -> Any:
            if (sent := step.tensors[index]) is None:
                return meta
            filled[index] = hashlib.sha256(sent.data).digest()
            return pickling.tensor_from(sent, meta, self._device)

        module, job = self._module_of(step.job), pickling.loads(step.job.payload)
        reference, supplier = self._function(step.reference, fill), self._function(step.inputs, fill)
        self._tuner, given = self._find(job, module)
        identity = fingerprint.of(step.job.origin.module, _spelling(job)) if self._tuner else ""
        if self._tuner and step.tensors:
            # The job first runs on meta tensors, as in its builds, since it may mix them with its arguments.
            own = self._tuner.tuner.profile_args
            if (
                (own.ref_prog and not reference)
                or (own.supply_prog and not supplier)
                or own.manual_check_prog
            ):
                self._tuner = self._find(pickling.loads(step.job.payload, fill), module)[0] or self._tuner
        captured = self._tuner.inputs if self._tuner and not supplier else None
        workload.require_data("`set_autotune_inputs` was given", captured or [])
        self._recipe = workload.Recipe(given, reference, supplier, comparison.Tolerance(step.rtol, step.atol))
        if self._tuner:
            own = self._tuner.tuner.profile_args
            self._recipe = workload.Recipe(
                given,
                reference or (None if own.skip_check else own.ref_prog),
                supplier or own.supply_prog,
                comparison.Tolerance(
                    own.rtol if step.rtol is None else step.rtol,
                    own.atol if step.atol is None else step.atol,
                    own.max_mismatched_ratio,
                ),
                own.supply_type,
                own.manual_check_prog,
            )
        recipe = self._recipe
        settings = (
            dict(sorted(given.items())),
            repr(recipe.tolerance),
            recipe.supply_type.name,
            workload.SEED,
        )
        # A fingerprint does not look inside a library's objects, such as a torch module.
        data = [[*filled.values(), *(captured or ())]] if filled or captured else []
        digest = fingerprint.of(recipe.reference, recipe.supplier, recipe.judge, settings, *data)
        configs = self._tuner.configs() if self._tuner else None
        suggest = self._function(step.hints, fill)
        starts = hints.read(suggest(*job.args, **job.kwargs)) if suggest else ()
        return CaseOpened(digest, recipe.reference is not None, configs, identity, starts)

    def rehearse(self) -> None:
        """While the first kernel is being built: make its inputs, and pay CUDA's costs of first use."""
        likely, self._likely = self._likely, None
        if likely and self._device == "cuda":
            with contextlib.suppress(Exception):  # a real kernel meets the same error, and reports it
                work = self._workload_for(likely)
                work.flaw(work.expected, work.written())
                timing.on_gpu(lambda: None, lambda: None, 1)

    def load(self, step: measurement.Load) -> Loaded:
        key = step.request.key
        if key not in self._kernels:
            folder = Path(tempfile.mkdtemp(dir=self._scratch), key)
            folder.mkdir()
            for name, data in step.entry.files.items():
                (folder / name).write_bytes(data)
            self._kernels[key] = keys.load(step.request, folder)
        self._workload_for(self._kernels[key])
        return Loaded()

    def run(self, step: measurement.Launch) -> Measurement:
        kernel = self._kernels[step.key]
        flaw, written = self._launch_once(kernel, step.check)
        if flaw:  # an earlier kernel may have scribbled on the inputs or on the reference's outputs
            self._workload = None
            flaw, written = self._launch_once(kernel, step.check)
        if flaw:
            self._workload = None
            return Measurement(TrialStatus.WRONG, flaw)

        work = self._workload_for(kernel)
        timer = timing.on_cpu if self._device == "cpu" else timing.on_gpu

        def sample(count: int) -> list[float]:
            return timer(lambda: kernel(*work.inputs), lambda: work.restore(written), count)

        samples = sample(FIRST_LAUNCHES)
        if step.give_up_above is None or min(samples) <= step.give_up_above:
            affordable = int(MAX_TIMING_MS / max(statistics.median(samples), 1e-6))
            if (more := min(step.launches, affordable) - len(samples)) > 0:
                samples += sample(more)
        work.restore(written)
        return Measurement(TrialStatus.OK, None, tuple(samples))

    def export(self, step: measurement.Export) -> Exported:
        assert self._tuner is not None
        root = Path(tempfile.mkdtemp(dir=self._scratch))
        return self._tuner.export(self._kernels[step.key], step.config, step.latency_ms, root)

    def _find(
        self, job: Job, module: ModuleType | None
    ) -> tuple[tuner_call.TunerCall | None, dict[str, Any]]:
        """The job's `@autotune` call, and the arguments that it launches with."""
        given: dict[str, Any] = {}

        def call() -> None:
            kernel = elaborate.kernel_of(job, module)
            given.update(_launch_arguments(kernel, job))
            elaborate.entry_point(kernel)(*job.args, **job.kwargs)

        def note(func: Any, out_idx: Any) -> None:
            self._likely = workload.outline(func, out_idx)

        return tuner_call.find(call, note), given

    def _launch_once(self, kernel: Any, check: bool) -> tuple[str | None, list[int]]:
        """The output's flaw, and which inputs the kernel writes to."""
        work = self._workload_for(kernel)
        with comparison.poisoned_outputs(kernel) if check else contextlib.nullcontext():
            returned = kernel(*work.inputs)
        self._synchronize()
        written = work.written()
        return work.flaw(returned, written) if check else None, written

    def _workload_for(self, kernel: Any) -> workload.Workload:
        signature = workload.signature(kernel)
        if self._workload is None or self._workload[0] != signature:
            self._workload = None  # frees its memory first
            self._workload = signature, workload.Workload(self._recipe, kernel, self._device)
            self._synchronize()
        return self._workload[1]

    def _function(self, call: Call | None, fill: Callable[[int, Any], Any]) -> Callable[..., Any] | None:
        if call is None:
            return None
        module = self._module_of(call)
        function: Callable[..., Any] = elaborate.kernel_of(pickling.loads(call.payload, fill), module)
        if not callable(function):
            raise TypeError(f"A reference or a supplier must be a function, not a {type(function).__name__}.")
        return function

    def _synchronize(self) -> None:
        if self._device == "cuda":
            torch.cuda.synchronize()


def _spelling(job: Job) -> list[Any]:
    """A job without its file's path, which changes when a checkout moves."""
    kernel = job.kernel.rpartition(":")[2] if isinstance(job.kernel, str) else job.kernel
    return [_spelling(kernel) if isinstance(kernel, Job) else kernel, job.args, sorted(job.kwargs.items())]


def _launch_arguments(kernel: Any, job: Job) -> dict[str, Any]:
    """An eager kernel's call holds its tensors and scalars. A lazy one's holds neither."""
    if not any(isinstance(value, torch.Tensor) for value in (*job.args, *job.kwargs.values())):
        return {}
    names = getattr(getattr(getattr(kernel, "jit_impl", kernel), "signature", None), "parameters", ())
    return {**dict(zip(names, job.args, strict=False)), **job.kwargs}


def _driver_version() -> str:
    nvml, text = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.create_string_buffer(96)
    if status := nvml.nvmlInit_v2() or nvml.nvmlSystemGetDriverVersion(text, len(text)):
        raise RuntimeError(f"NVML gave error {status} for the driver's version.")
    return text.value.decode()
