"""Finds third-party backends in the entry-point group `aiocomm.backends`."""

from __future__ import annotations

from collections.abc import Callable

import msgspec

from aiocomm.backends.protocol import PROTOCOL_VERSION, Backend, BackendContext

BUILT_IN = ("auto", "tcp", "nccl")


def find_plugin(name: str, options: object) -> Callable[[BackendContext], Backend] | None:
    """What makes the named backend with these options, or None for a built-in one.

    An entry point names a class with `protocol_version`, a dataclass or Struct `Options`, and the
    constructor `(context, options)`.
    """
    if name in BUILT_IN:
        if options is not None:
            raise ValueError(f"backend_options are for plug-ins, and {name!r} is built in: leave them out")
        return None
    from importlib.metadata import entry_points

    installed = {entry.name.lower(): entry for entry in entry_points(group="aiocomm.backends")}
    if name not in installed:
        choices = ", ".join(map(repr, (*BUILT_IN, *sorted(installed))))
        raise ValueError(f"there is no backend {name!r}: choose from {choices}, or install its package")
    plugin = installed[name].load()
    version = getattr(plugin, "protocol_version", None)
    if version != PROTOCOL_VERSION:
        raise ValueError(
            f"backend {name!r} is written for version {version} of the backend protocol, and this aiocomm "
            f"speaks version {PROTOCOL_VERSION}: install releases of the two that match"
        )
    if not isinstance(options, plugin.Options):
        try:
            options = msgspec.convert(options or {}, plugin.Options)
        except msgspec.ValidationError as error:
            raise ValueError(f"bad backend_options for {name!r}: {error}") from None
    return lambda context: plugin(context, options)
