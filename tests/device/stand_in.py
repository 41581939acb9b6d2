"""An accelerator for machines that have none: the devices "standin:0" and "standin:1".

As on CUDA, operands must share a device, autograd runs on a thread for each device, each device has
its own random numbers, new memory is dirty (it reads as NaN), and a bad index or probability does
not raise: some later call does, and every call after it. Kernels and reads by the host are counted.

The kernels are the CPU's and run at once, so it shows neither CUDA's rounding, nor races between
streams, nor speed. `load()` changes the whole process for good, and must come before its first
backward pass. Tests get it through the fixtures of `tests.device.plugin`.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
import sys
import types
from pathlib import Path

import torch
from filelock import FileLock
from torch.utils._pytree import tree_map_only

NAME = "standin"
SOURCE = Path(__file__).with_suffix(".cpp")
TORCH = Path(torch.__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "torchlens-nb-tests"


class UnavailableError(Exception):
    """The stand-in cannot be built here."""


class StandIn(ctypes.Structure):
    """The counters and switches, which all may be set. Both devices share them."""

    _fields_ = [
        (name, ctypes.c_int64)
        for name in (
            "kernels",  # launches and copies for which the host does not wait
            "host_reads",  # waits for the device: item(), tolist(), cpu(), synchronize(), nonzero()
            "uploads",  # blocking copies to the device, for which the host waits too
            "allocated",  # bytes
            "peak",  # the most that `allocated` has been
            "memory_limit",  # bytes, or 0 for no limit
            "has_asserted",  # a kernel has asserted, so every read raises
            "kernels_until_error",  # how many launches still succeed after that
            "is_like_mps",  # no float64, take or waiting for a stream; MPS's errors; no asserts
            "is_capturing",  # as in torch.cuda.graph, where every wait raises
        )
    ]

    def reset(self):
        """Bring a dead device back, turn the switches off, and start counting from now."""
        self.has_asserted = self.is_like_mps = self.is_capturing = self.memory_limit = 0
        self.kernels = self.host_reads = self.uploads = 0
        self.peak, self.kernels_until_error = self.allocated, 3


def build():
    """The path of the library, which is compiled once for each source and torch."""
    key = SOURCE.read_bytes() + f"{TORCH} {torch.__version__}".encode()
    library = CACHE / f"stand-in-{hashlib.sha256(key).hexdigest()[:16]}.so"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            _compile(library.with_suffix(".part")).replace(library)
    return library


def _compile(target):
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    if sys.platform == "win32" or compiler is None:
        raise UnavailableError("the stand-in device needs a C++ compiler, on Linux or macOS")
    # conda keeps torch's libraries beside those of the environment.
    folders = (TORCH / "lib", Path(sys.prefix) / "lib")
    command = [
        *(compiler, SOURCE, "-o", target, "-std=c++20", "-shared", "-fPIC", f"-I{TORCH}/include"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(flag for folder in folders for flag in (f"-L{folder}", f"-Wl,-rpath,{folder}")),
        *("-lc10", "-ltorch_cpu"),
    ]
    built = subprocess.run(command, capture_output=True, text=True)
    if built.returncode:
        errors = [line for line in built.stderr.splitlines() if "error" in line] or [built.stderr]
        raise UnavailableError(
            f"the stand-in device does not build for torch {torch.__version__}: {errors[0]}"
        )
    return target


@functools.cache
def load():
    library = ctypes.CDLL(str(build()), ctypes.RTLD_GLOBAL)
    library.stand_in_state.restype = ctypes.POINTER(StandIn)
    stand_in = library.stand_in_state().contents
    stand_in.reset()
    torch.utils.rename_privateuse1_backend(NAME)
    torch._register_device_module(NAME, _device_module(stand_in, library))
    stand_in.autocast = _register_autocast()
    return stand_in


def _device_module(stand_in, library):
    """`torch.standin`, with the functions of `torch.cuda` that programs use most."""

    def index_of(device):
        index = device if isinstance(device, int | None) else torch.device(device).index
        return torch.accelerator.current_stream().device_index if index is None else index

    def on_generator(device, action):
        library.stand_in_swap_random_states(index_of(device))
        try:
            return action()
        finally:
            library.stand_in_swap_random_states(index_of(device))

    def manual_seed_all(seed):
        for index in (0, 1):
            on_generator(index, lambda: torch.default_generator.manual_seed(seed + 1))

    def mem_get_info(device=None):
        total = stand_in.memory_limit or 16 << 30
        return total - stand_in.allocated, total

    module = types.ModuleType(f"torch.{NAME}")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 2,
        current_device=lambda: index_of(None),
        device=lambda device: contextlib.nullcontext(),
        synchronize=lambda device=None: torch.accelerator.synchronize(device),
        is_current_stream_capturing=lambda: bool(stand_in.is_capturing),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        manual_seed_all=manual_seed_all,
        get_rng_state=lambda device=None: on_generator(device, torch.get_rng_state),
        set_rng_state=lambda state, device=None: on_generator(
            device, lambda: torch.set_rng_state(state)
        ),
        empty_cache=lambda: None,
        mem_get_info=mem_get_info,
        memory_allocated=lambda device=None: stand_in.allocated,
        memory_reserved=lambda device=None: stand_in.allocated,
        max_memory_allocated=lambda device=None: stand_in.peak,
        reset_peak_memory_stats=lambda device=None: setattr(stand_in, "peak", stand_in.allocated),
    )
    return module


def _register_autocast():
    """The commonest of CUDA's casts. They last as long as the libraries that are returned."""
    narrow = "linear matmul mm bmm addmm baddbmm conv1d conv2d scaled_dot_product_attention"
    wide = "softmax.int log_softmax.int layer_norm exp log mse_loss nll_loss cross_entropy_loss"
    key = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)

    def casting(name, dtype_of):
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet), overload or "default")

        def cast(tensor):
            is_cast = tensor.is_floating_point() and tensor.dtype != torch.float64
            return tensor.to(dtype_of()) if is_cast and tensor.device.type == NAME else tensor

        def kernel(*args, **kwargs):
            with torch._C._ExcludeDispatchKeyGuard(key):
                args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
                return op(*args, **kwargs)

        return kernel

    others, aten = (torch.library.Library(name, "IMPL") for name in ("_", "aten"))
    with contextlib.suppress(RuntimeError):  # Newer versions of torch have one already.
        others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for names, dtype_of in (
        (narrow, lambda: torch.get_autocast_dtype(NAME)),
        (wide, lambda: torch.float32),
    ):
        for name in names.split():
            aten.impl(name, casting(name, dtype_of), "AutocastPrivateUse1")
    return others, aten
