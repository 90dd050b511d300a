"""`_cuda` by itself: its declarations, its compiler, and what it says of a machine."""

import ctypes
import importlib.metadata
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import _cuda
from _cuda import compiler, description, driver, libraries
from tests.cuda.simulation.driver import Driver
from tests.cuda.simulation.nccl import Nccl

CONSTANTS = {
    "CUDA_ERROR_NOT_READY": driver.PENDING,
    "CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED": driver.PEER_ACCESS_ALREADY_ENABLED,
    "CU_EVENT_DISABLE_TIMING": driver.EVENT_DISABLE_TIMING,
    "CU_STREAM_NON_BLOCKING": driver.STREAM_NON_BLOCKING,
    "CU_STREAM_CAPTURE_MODE_RELAXED": driver.CAPTURE_MODE_RELAXED,
    "CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS": driver.IPC_LAZY_PEER_ACCESS,
    "CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL": driver.POINTER_DEVICE_ORDINAL,
    "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR": driver.COMPUTE_CAPABILITY_MAJOR,
    "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR": driver.COMPUTE_CAPABILITY_MINOR,
}


def test_the_declarations_are_those_of_nvidias_header(gpus):
    lines = [
        "#include <array>",
        "#include <cuda.h>",
        "template <class... A> constexpr auto sizes(CUresult(A...)) { return std::array{sizeof(A)...}; }",
        "#define TEXT(name) #name\n#define EXPANDED(name) TEXT(name)",
        *(f"static_assert({name} == {value});" for name, value in CONSTANTS.items()),
    ]
    for name, arguments in driver.SIGNATURES.items():
        expected = ", ".join(f"{ctypes.sizeof(argument)}ul" for argument in arguments)
        lines.append(f"static_assert(sizes({name}) == std::array{{{expected}}});")
        # The header turns an outdated name into its successor's, and the library exports both.
        lines.append(f'static_assert(sizeof(EXPANDED({name})) == sizeof("{name}"));')
    headers = importlib.metadata.distribution("nvidia-cuda-runtime-cu12").locate_file(
        "nvidia/cuda_runtime/include"
    )
    command = ["g++", "-std=c++20", "-fsyntax-only", f"-I{headers}", "-xc++", "-"]
    checked = subprocess.run(command, input="\n".join(lines), text=True, capture_output=True)
    assert checked.returncode == 0, checked.stderr


def test_opening_a_gpu_starts_the_driver_and_that_gpu_alone(gpus):
    assert _cuda.current_device() is None and not gpus.initialised
    array = _cuda.to_device(np.arange(3), 5)
    assert [gpu.index for gpu in gpus.gpus if gpu.started] == [5] and _cuda.current_device() is None
    assert array.tolist() == [0, 1, 2] and _cuda.device_of(array.data.ptr + 8) == 5
    with pytest.raises(ValueError, match="no GPU 9, as this process sees 9"):
        _cuda.open_device(9)


def test_preloading_raises_nothing_for_a_gpu_that_is_not_there(gpus):
    _cuda.preload(99)
    assert gpus.initialised and not any(gpu.started for gpu in gpus.gpus)


@pytest.fixture
def cache(gpus, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "aiocomm"


def test_the_compiler_copes_with_paths_and_with_start_up_code_that_prints(cache, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('welcome')")
    monkeypatch.setattr(sys, "path", [tmp_path, *sys.path])
    assert compiler.compiled(80).startswith(b"\x7fELF")


def test_the_cache_goes_by_source_architecture_and_version(cache, tmp_path, monkeypatch):
    serials = iter(range(99))
    monkeypatch.setattr(compiler, "_compile_apart", lambda _: b"code %d" % next(serials))
    assert [compiler.compiled(90), compiler.compiled(80), compiler.compiled(90)] == [
        b"code 0",
        b"code 1",
        b"code 0",
    ]
    monkeypatch.setattr(Driver, "version", 13000)
    assert compiler.compiled(90) == b"code 2"
    monkeypatch.setattr(compiler, "SOURCE", Path(__file__))
    assert compiler.compiled(90) == compiler.compiled(90) == b"code 3"
    for path in cache.iterdir():
        path.write_bytes(path.read_bytes()[:-1])
    assert compiler.compiled(90) == b"code 4"
    monkeypatch.setenv("XDG_CACHE_HOME", __file__)  # where nothing can be written
    assert compiler.compiled(90) == b"code 5"


def test_a_compiler_that_fails_or_hangs_says_so(cache, monkeypatch):
    with pytest.raises(
        RuntimeError, match=r"did not compile: .*too new for a GPU of compute capability 1\.0"
    ):
        compiler.compiled(10)
    monkeypatch.setattr(compiler, "TIMEOUT_SECONDS", 0.001)
    with pytest.raises(RuntimeError, match=r"did not compile within 0\.001 s"):
        compiler.compiled(90)


def test_a_gpu_that_is_newer_than_the_compiler_gets_ptx(gpus):
    code = compiler.compile_here(990)
    assert all(
        f".entry {name}(".encode() in code for name in ("copy_segments", "copy_strided", "combine", "convert")
    )


def test_a_healthy_machine(gpus):
    found = _cuda.describe()
    assert (found.devices[8], found.driver, found.nccl) == ("Simulated GPU, 80 GiB", "12.9", "2.28.9")
    assert found.runtime.startswith("12.") and not found.problems


def test_no_driver_is_no_problem_until_a_gpu_array_comes(monkeypatch):
    monkeypatch.setattr(driver, "installed", lambda: None)
    assert _cuda.describe() == _cuda.Description() and _cuda.current_device() is None
    with pytest.raises(ImportError, match=r"libcuda\.so\.1 did not load"):
        driver.libcuda.__wrapped__()


def test_without_the_extra_the_error_has_the_install_command(gpus, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy_backends.cuda.api.driver", None)
    with pytest.raises(ImportError, match=r'need CuPy.*pip install "\.\[cuda12\]"'):
        libraries.cupy_driver()
    ((cause, fix),) = _cuda.describe().problems
    assert "need CuPy" in cause and fix == libraries.INSTALL


def test_versions_that_clash_are_named(gpus, tmp_path, monkeypatch):
    (tmp_path / "version.py").write_text("cuda = '13.0'")
    found = types.SimpleNamespace(version="15.0.0", locate_file=lambda _: tmp_path / "version.py")
    monkeypatch.setattr(description, "_installed", lambda name: found)
    monkeypatch.setattr(Driver, "version", 11080)
    monkeypatch.setattr(Nccl, "version", 22105)
    problems = dict(_cuda.describe().problems)
    assert list(problems) == [
        "CuPy is built for CUDA 12, and the driver supports only CUDA 11",
        "CuPy is built for CUDA 12, which clashes with torch's CUDA 13.0",
        "nvidia-nccl-cu12 and nvidia-nccl-cu13 are both installed, and overwrite each other",
        "CuPy is version 15.0.0, and aiocomm needs 14",
        "NCCL 2.21.5 is older than 2.26",
    ]
    assert '".[cuda13]" beside torch' in list(problems.values())[1]


def test_a_driver_that_does_not_start_is_a_problem(gpus, monkeypatch):
    monkeypatch.setattr(Driver, "cuInit", lambda self: 999)
    assert _cuda.describe().problems[0][0] == "CUDA does not start: CUDA error 999"
