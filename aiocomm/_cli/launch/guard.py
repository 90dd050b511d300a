"""Makes sure that no process outlives the job, however the launcher ends.

The command that the user started stays in front and only passes signals on. A forked supervisor
does the work. Each adopts the orphans below it, and whichever outlives the other kills them all.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Set
from pathlib import Path
from typing import NoReturn

from aiocomm._errors import Error

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_OTHER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP, signal.SIGCONT)
_PR_SET_CHILD_SUBREAPER = 36
# A process stuck in a driver can outlast even SIGKILL.
_SWEEP_SECONDS = 30.0


def relayed_signals() -> list[signal.Signals]:
    """The signals that the front passes on. They are blocked when the supervisor starts."""
    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    return [each for each in ENDING_SIGNALS + _OTHER_SIGNALS if not (under_nohup and each is signal.SIGHUP)]


def guarded(supervise: Callable[[int], int]) -> int:
    """Call `supervise` in a child, with a descriptor that reaches its end if this process dies."""
    bystanders = set(_children())  # A shell that execs us leaves us its own, such as `>(tee log)`.
    signals = relayed_signals()
    # Were a standard stream closed, one of our pipes would take its number.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)
    watched, held = os.pipe()
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    _adopt_orphans()
    supervisor = os.fork()
    if supervisor == 0:
        os.close(held)
        _become_supervisor(supervise, watched)
    os.close(watched)

    def relay(number: int, _: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(supervisor, number)
        if number == signal.SIGTSTP:
            os.kill(os.getpid(), signal.SIGSTOP)

    for number in signals:
        signal.signal(number, relay)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
    status = os.waitstatus_to_exitcode(os.waitpid(supervisor, 0)[1])
    if status < 0:
        sweep(bystanders)
        print(f"aiocomm run: the supervising process {describe(status)}", file=sys.stderr)
    return shell_status(status)


def _become_supervisor(supervise: Callable[[int], int], front: int) -> NoReturn:
    status = 1
    try:
        # Out of the terminal's reach, Ctrl-C arrives once: through the front.
        os.setsid()
        _adopt_orphans()
        try:
            status = supervise(front)
        finally:
            sweep()
    except (Error, OSError) as error:
        print(f"aiocomm run: {error}", file=sys.stderr, flush=True)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def sweep(bystanders: Set[int] = frozenset(), patience: float = 0.0) -> None:
    """Reap every descendant, and kill those that outstay `patience` seconds.

    A dead child's children become ours, and go in the next round.
    """
    began = time.monotonic()
    while (children := set(_children()) - bystanders) and time.monotonic() < began + _SWEEP_SECONDS:
        for pid in children:
            if not os.waitpid(pid, os.WNOHANG)[0] and time.monotonic() >= began + patience:
                with contextlib.suppress(PermissionError):
                    os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)


def shell_status(status: int) -> int:
    """A return code as a shell reports it: 128 plus the number of a fatal signal."""
    return status if status >= 0 else 128 - status


def describe(status: int) -> str:
    """What a return code says of a process, as the end of a sentence."""
    if status >= 0:
        return f"exited with status {status}"
    names = {each.value: each.name for each in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"


def _adopt_orphans() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def _children() -> Iterator[int]:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            # The name comes before the last bracket, and may itself hold spaces and brackets.
            _state, parent, *_ = (path / "stat").read_bytes().rpartition(b")")[2].split()
            if int(parent) == os.getpid():
                yield int(path.name)
