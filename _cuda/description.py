"""What this machine offers for GPU work, and what is wrong with it."""

from __future__ import annotations

import dataclasses

from _cuda import libraries


@dataclasses.dataclass
class Description:
    """A version is None where that library is absent. Each problem comes with its fix."""

    cupy: str | None = None
    driver: str | None = None
    runtime: str | None = None
    nccl: str | None = None
    devices: list[str] = dataclasses.field(default_factory=list)
    problems: list[tuple[str, str]] = dataclasses.field(default_factory=list)


def _cuda_version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def describe() -> Description:
    """Never raises. A machine without NVIDIA's driver has no problems: it just has no GPU."""
    found = Description()
    try:
        libraries.libcuda()
    except OSError:
        return found
    try:
        found.cupy = libraries.cupy_module("cupy").__version__
        runtime = libraries.runtime()
        found.driver = _cuda_version(runtime.driverGetVersion())
        found.runtime = _cuda_version(runtime.runtimeGetVersion())
        for index in range(runtime.getDeviceCount()):
            device = runtime.getDeviceProperties(index)
            found.devices.append(f"{device['name'].decode()}, {device['totalGlobalMem'] / 2**30:.0f} GiB")
        version = libraries.library("nccl").get_version()
        found.nccl = f"{version // 10000}.{version // 100 % 100}.{version % 100}"
        libraries.library("nvrtc")
    except libraries.CudaUnavailableError as error:
        found.problems.append((f"GPU arrays cannot be used: {error.__cause__}", libraries.INSTALL))
    except RuntimeError as error:
        fix = "check `nvidia-smi` and CUDA_VISIBLE_DEVICES; the driver must support the extra's CUDA version"
        found.problems.append((f"CUDA does not start: {error}", fix))
    return found
