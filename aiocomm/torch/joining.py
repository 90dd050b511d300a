"""Makes the group that torch asks for. Each of torch's groups is a group of its own here."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import secrets
import weakref
from typing import Any

import torch.distributed as dist

from aiocomm import blocking
from aiocomm._control import environment
from aiocomm._errors import Error
from aiocomm._group.settings import Accumulate, ErrorMode
from aiocomm.torch.errors import for_torch
from aiocomm.torch.launcher import LauncherStore
from aiocomm.torch.process_group import ProcessGroup
from aiocomm.torch.stores import TorchStore


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Settings to pass as `pg_options=` to torch's `init_process_group` or `new_group`.

    Args:
        backend, backend_options, accumulate, error_mode, token: As for `aiocomm.init_process_group`.
        wait_on_stream: Have `wait` on a CUDA collective order the current stream and return, as NCCL's
            does. The host runs ahead, and so learns of a failure only at a later call.
    """

    backend: str = "auto"
    backend_options: object = None
    accumulate: Accumulate = "native"
    error_mode: ErrorMode = "raise"
    token: str | None = dataclasses.field(default=None, repr=False)
    wait_on_stream: bool = False


def create_group(request: Any, options: Options | None) -> ProcessGroup:
    """torch calls this on each member of a new group."""
    if options is not None and not isinstance(options, Options):
        raise TypeError(f"pg_options must be an aiocomm.torch.Options, not {type(options).__name__}")
    timeout, world = request.timeout, dist.group.WORLD
    if isinstance(world, ProcessGroup):
        # DeviceMesh and FSDP make subgroups with neither, and torch would give those 30 minutes.
        options = options or world.options
        if timeout == dist.default_pg_timeout:
            timeout = world.group.timeout
    options = options or Options()
    try:
        return ProcessGroup(_join(request, timeout, options), request.store, options)
    except Error as error:
        raise for_torch(error) from None


def _join(request: Any, timeout: Any, options: Options) -> blocking.ProcessGroup:
    join = functools.partial(
        blocking.init_process_group,
        backend=options.backend,
        backend_options=options.backend_options,
        accumulate=options.accumulate,
        error_mode=options.error_mode,
        token=options.token,
        timeout=timeout,
        join=False,
    )
    place = {"rank": request.group_rank, "world_size": request.group_size}
    name = f"torch/{request.group_id}" if request.global_ranks_in_group else "torch"
    root = request.store._underlying_non_prefix_store
    if not isinstance(root, (LauncherStore, dist.TCPStore)):
        return join(store=TorchStore(request.store), name=name, **place)
    # With a client of our own nothing polls, and `aiocomm status` finds the group.
    name = _unused_name(name, request.store, root)
    if (
        environment.launcher_store() == (root.host, root.port)
        and environment.position() == environment.Position("aiocomm", *place.values())
        and not request.global_ranks_in_group
    ):
        # Left to the environment, joining also hears from the launcher of a rank that will never come.
        return join(name=name)
    with contextlib.ExitStack() as undo:
        store = blocking.Store.connect(
            root.host, root.port, timeout=timeout, allow_tokenless=not isinstance(root, LauncherStore)
        ).wrapped
        undo.callback(store.close_now)
        group = join(store=store, name=name, **place)
        weakref.finalize(group, undo.pop_all().close).atexit = False  # hooks may yet use it
        return group


def _unused_name(name: str, store: dist.Store, root: dist.Store) -> str:
    """Our client sees past torch's prefixes, which may be all that tells two jobs in one store apart."""
    mark = store.compare_set("aiocomm/mark", "", secrets.token_hex(4)).decode()
    holder = root.compare_set(f"aiocomm/names/{name}", "", mark).decode()
    return name if holder == mark else f"{name}-{mark}"
