"""What this machine offers for GPU work, and what is wrong with it."""

from __future__ import annotations

import ctypes
import dataclasses
import runpy
from collections.abc import Iterator
from typing import Any

from _cuda import driver, libraries

_OLDEST_NCCL = 22600


@dataclasses.dataclass
class Description:
    """A version is None where that library is absent. Each problem comes with its fix."""

    cupy: str | None = None
    driver: str | None = None
    runtime: str | None = None
    nccl: str | None = None
    devices: list[str] = dataclasses.field(default_factory=list)
    problems: list[tuple[str, str]] = dataclasses.field(default_factory=list)


def describe() -> Description:
    """Never raises. A machine without NVIDIA's driver has no problems: it just has no GPU."""
    found = Description()
    if driver.installed() is None:
        return found
    try:
        found.driver = _cuda_version(driver.version())
        driver.call("cuInit", 0)
        found.devices = [_name(index) for index in range(driver.fetch(ctypes.c_int, "cuDeviceGetCount"))]
        found.cupy = libraries.cupy_module("cupy").__version__
        build = libraries.cupy_driver().get_build_version()
        found.runtime = _cuda_version(build)
        found.problems += _clashes(build // 1000, driver.version() // 1000)
        nccl = libraries.library("nccl").get_version()
        found.nccl = f"{nccl // 10000}.{nccl // 100 % 100}.{nccl % 100}"
        if nccl < _OLDEST_NCCL:
            found.problems.append((f"NCCL {found.nccl} is older than 2.26", libraries.INSTALL))
        libraries.library("nvrtc")
    except libraries.CudaUnavailableError as error:
        cause, _, fix = str(error).rpartition(": ")
        found.problems.append((cause, fix))
    except RuntimeError as error:
        found.problems.append(
            (f"CUDA does not start: {error}", "check `nvidia-smi` and CUDA_VISIBLE_DEVICES")
        )
    return found


def _cuda_version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def _name(index: int) -> str:
    name = ctypes.create_string_buffer(256)
    driver.call("cuDeviceGetName", name, len(name), index)
    memory = driver.fetch(ctypes.c_size_t, "cuDeviceTotalMem_v2", index)
    return f"{name.value.decode()}, {memory / 2**30:.0f} GiB"


def _clashes(ours: int, supported: int) -> Iterator[tuple[str, str]]:
    """Given the major versions of CUDA that CuPy was built for, and that the driver supports."""
    theirs = _torchs_cuda()
    wanted = int(theirs.partition(".")[0]) if theirs else ours
    if ours > supported:
        yield (
            f"CuPy is built for CUDA {ours}, and the driver supports only CUDA {supported}",
            "install a newer driver, or the extra for the driver's CUDA in a new environment",
        )
    # Both wheels put libnccl.so.2 in one place, so the later one overwrote the other's.
    mend = f'in a new environment, install ".[cuda{wanted}]"{" beside torch" if theirs else ""}'
    if wanted != ours:
        yield f"CuPy is built for CUDA {ours}, which clashes with torch's CUDA {theirs}", mend
    if all(_installed(f"nvidia-nccl-cu{major}") for major in (12, 13)):
        yield "nvidia-nccl-cu12 and nvidia-nccl-cu13 are both installed, and overwrite each other", mend
    if (cupy := _installed(f"cupy-cuda{ours}x")) and not cupy.version.startswith("14."):
        yield f"CuPy is version {cupy.version}, and aiocomm needs 14", libraries.INSTALL


def _installed(name: str) -> Any:
    from importlib import metadata  # slow to import

    return next(iter(metadata.distributions(name=name)), None)


def _torchs_cuda() -> str | None:
    """Without importing torch, which a clash can make fail."""
    torch = _installed("torch")
    if torch is None or not (path := torch.locate_file("torch/version.py")).exists():
        return None
    return runpy.run_path(str(path)).get("cuda")
