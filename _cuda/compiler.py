"""Compiles kernels.cu with NVRTC, and keeps the result in the user's cache directory."""

from __future__ import annotations

import contextlib
import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from _cuda import driver, libraries

SOURCE = Path(__file__).with_name("kernels.cu")
TIMEOUT_SECONDS = 120.0

_OPTIONS = ["--fmad=false"]
_PROGRAM = (
    "import sys, _cuda.compiler as c; c.Path(sys.argv[2]).write_bytes(c.compile_here(int(sys.argv[1])))"
)


def compiled(architecture: int) -> bytes:
    """The kernels for that compute capability, from the cache if they are there."""
    versions = (libraries.cupy_driver().get_build_version(), driver.version())
    key = hashlib.sha256(repr((SOURCE.read_bytes(), _OPTIONS, architecture, versions)).encode()).hexdigest()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "aiocomm")
    with contextlib.suppress(OSError):
        code = (cache / key).read_bytes()
        # The driver takes no length, and would read past the end of a file that a crash cut short.
        if hashlib.sha256(code[32:]).digest() == code[:32]:
            return code[32:]
    code = _compile_apart(architecture)
    with contextlib.suppress(OSError):  # a read-only home only costs time
        cache.mkdir(0o700, parents=True, exist_ok=True)
        (cache / key).write_bytes(hashlib.sha256(code).digest() + code)
    return code


def _compile_apart(architecture: int) -> bytes:
    """In a process of its own: loading NVRTC holds the GIL for tenths of a second."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    with tempfile.NamedTemporaryFile() as output:
        command = [sys.executable, "-P", "-c", _PROGRAM, str(architecture), output.name]
        try:
            done = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                env=environment,
                timeout=TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise RuntimeError(
                f"the GPU kernels did not compile within {TIMEOUT_SECONDS:g} s: run `aiocomm doctor`"
            ) from None
        if done.returncode:
            reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise RuntimeError(f"the GPU kernels did not compile: {reason or f'status {done.returncode}'}")
        return output.read()


def compile_here(architecture: int) -> bytes:
    """Machine code for that compute capability, or PTX if the GPU is newer than the compiler."""
    nvrtc = libraries.library("nvrtc")
    known = max((number for number in nvrtc.getSupportedArchs() if number <= architecture), default=None)
    if known is None:
        raise RuntimeError(
            f"this CUDA is too new for a GPU of compute capability {architecture / 10}: use CUDA 12"
        )
    target, fetch = ("sm", nvrtc.getCUBIN) if known == architecture else ("compute", nvrtc.getPTX)
    program = nvrtc.createProgram(SOURCE.read_text(), SOURCE.name, (), ())
    nvrtc.compileProgram(program, [f"-arch={target}_{known}", *_OPTIONS])
    return bytes(fetch(program))
