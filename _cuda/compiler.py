"""Compiles kernels.cu with NVRTC."""

from __future__ import annotations

import os
import pathlib
import subprocess
import sys

from _cuda import libraries

SOURCE = pathlib.Path(__file__).with_name("kernels.cu")

_PROGRAM = "import sys, _cuda; sys.stdout.buffer.write(_cuda.compiler.compile_here(int(sys.argv[1])))"


def compile_apart(architecture: int) -> bytes:
    """`compile_here` in a process of its own: loading NVRTC holds the GIL for tenths of a second."""
    command = [sys.executable, "-P", "-c", _PROGRAM, str(architecture)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=environment)
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise RuntimeError(f"the GPU kernels did not compile: {reason or f'status {done.returncode}'}")
    return done.stdout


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
    nvrtc.compileProgram(program, [f"-arch={target}_{known}", "--fmad=false"])
    return bytes(fetch(program))
