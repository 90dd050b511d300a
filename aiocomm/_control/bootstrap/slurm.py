"""What Slurm's variables leave to be worked out: where a step meets, and whether this process is in it."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from aiocomm._errors import RendezvousError
from aiocomm._runtime.variables import integer, text

_HOST = r"(?:[\w.-]|\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\])+"
#: A shell or Python with neither a script nor -c, in a command line whose words end with spaces.
_PROMPT = re.compile(
    r"(\S*/)?-?((a|ba|c|da|fi|k|tc|z)?sh|python[\d.]*t?( \S*/ipython3?)?) "
    r"(--(rcfile|init-file) \S+ |--\S+ |-[^cm\s]+ )*"
)


def first_node() -> tuple[str, bool]:
    """The first of the step's nodes, in a list such as `node[001,007-015],other`, and whether it is alone."""
    hosts = re.sub(r"\s", "", os.environ["SLURM_STEP_NODELIST"])
    match = re.fullmatch(f"({_HOST})(,{_HOST})*", hosts)
    if match is None:
        raise RendezvousError(
            f"SLURM_STEP_NODELIST is {hosts!r}, not a host list such as node[01-04]; "
            "set MASTER_ADDR to rank 0's host"
        )
    first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", match[1])
    # Each component of a heterogeneous step adds its nodes, so one may come twice.
    return first, set(hosts.split(",")) == {first} or not re.search(r",|\[\d+-", hosts)


def hosts_store(node: str) -> bool | None:
    """Whether this is the first task of `node`, or None if that is sure to be task 0.

    Where it may not be, the other nodes cannot tell where task 0 is, so it cannot host the store.
    """
    if text("SLURM_HET_SIZE") or "arbitrary" in (text("SLURM_DISTRIBUTION") or ""):
        name = text("SLURMD_NODENAME") or os.uname().nodename.partition(".")[0]
        return name == node and not integer("SLURM_LOCALID", 0)
    return None


def typed_at_a_prompt() -> bool:
    """Whether this process was started from the shell of `srun --pty bash`, so that no other task runs it.

    The variable alone does not tell. `srun --pty python train.py` sets it for tasks that all run the
    script, and the tasks of an `srun` that is typed in such a shell inherit it.
    """
    if not text("SLURM_PTY_PORT") or integer("SLURM_PROCID", 0):
        return False
    pid, task = os.getpid(), integer("SLURM_TASK_PID", 0)
    with contextlib.suppress(OSError):
        while task is not None:
            process = Path(f"/proc/{pid}")
            words = (process / "cmdline").read_text(errors="replace").replace("\0", " ")
            if _PROMPT.fullmatch(words) and os.readlink(process / "fd/0").startswith("/dev/pts/"):
                break
            if pid == task:
                return False
            pid = int((process / "stat").read_text(errors="replace").rpartition(")")[2].split()[1])
        return True
    return False
