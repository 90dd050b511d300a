"""Finds third-party backends in the entry-point group `aiocomm.backends`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from aiocomm.backends.protocol import PROTOCOL_VERSION, Backend, BackendContext

BUILT_IN = ("auto", "tcp", "nccl")


def find_plugin(name: str, options: object) -> Callable[[BackendContext], Backend] | None:
    """What makes the named backend with these options, or None for a built-in one.

    An entry point names a class with `protocol_version`, the constructor `(context, options)` and,
    if it takes any options, a dataclass or Struct `Options`.
    """
    if name in BUILT_IN:
        if options is not None:
            raise ValueError(f"backend_options are for plug-ins, and {name!r} is built in: leave them out")
        return None
    plugin = plugin_class(name)
    checked = _typed(name, options, getattr(plugin, "Options", None))
    return lambda context: plugin(context, checked)


def plugin_class(name: str) -> Any:
    """The installed plug-in of this name, or a ValueError that says why it cannot be used."""
    plugin = _load(name)
    version = getattr(plugin, "protocol_version", None)
    if version != PROTOCOL_VERSION:
        claim = "names no protocol_version" if version is None else f"is written for version {version!r}"
        raise ValueError(
            f"backend {name!r} {claim}, and this aiocomm speaks version {PROTOCOL_VERSION} of the backend "
            "protocol: install releases of the two that match"
        )
    return plugin


def _load(name: str) -> Any:
    from importlib.metadata import entry_points

    installed = entry_points(group="aiocomm.backends")
    found = {entry.value: entry for entry in installed if entry.name.lower() == name}
    if not found:
        choices = ", ".join(map(repr, (*BUILT_IN, *sorted(installed.names))))
        raise ValueError(f"there is no backend {name!r}: choose from {choices}, or install its package")
    if len(found) > 1:
        raise ValueError(f"{' and '.join(sorted(found))} both claim the backend {name!r}: uninstall one")
    (entry,) = found.values()
    try:
        return entry.load()
    except (ImportError, AttributeError) as error:
        raise ValueError(
            f"backend {name!r} ({entry.value}) cannot be loaded: {error}. Install what it needs, and a "
            f"release of it that is written for version {PROTOCOL_VERSION} of the backend protocol"
        ) from error


def _typed(name: str, options: object, kind: type | None) -> object:
    if kind is None:
        if options:
            raise ValueError(f"backend {name!r} takes no backend_options: leave them out")
        return None
    if isinstance(options, kind):
        return options
    if not isinstance(options, Mapping | None):
        raise TypeError(f"backend_options must be a dict or a {kind.__qualname__}, not {type(options)}")
    from msgspec.inspect import type_info

    # Converting would drop a misspelt option without a word.
    known = [field.encode_name for field in type_info(kind).fields]  # type: ignore[attr-defined]
    if unknown := [key for key in options or () if key not in known]:
        raise ValueError(f"backend {name!r} has no option {unknown[0]!r}: choose from {', '.join(known)}")
    try:
        return msgspec.convert(options or {}, kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"bad backend_options for {name!r}: {error}") from None
