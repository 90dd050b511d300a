"""Where an etcd cluster is and how to reach it, as arguments or a URL give it."""

from __future__ import annotations

import dataclasses
import math
import os
import re
from collections.abc import Iterable
from typing import Self
from urllib.parse import quote, unquote

from aiocomm import _net as net
from aiocomm._store.base import Timeout, checked_address, seconds

File = str | os.PathLike[str]

DEFAULT_NAMESPACE = "/aiocomm"
DEFAULT_PORT = 2379
#: A job that is suspended overnight still finds its listing.
DEFAULT_TTL = 24 * 3600
_LONGEST_TTL = 9_000_000_000  # etcd's own limit
FILE_SETTINGS = ("cacert", "cert", "key")
_SETTINGS = ("protocol", *FILE_SETTINGS, "ttl", "namespace")


@dataclasses.dataclass(frozen=True)
class EtcdLocation:
    """What an `etcd://` URL says."""

    endpoints: tuple[net.Address, ...]
    namespace: str | None = None
    tls: bool = False
    cacert: str | None = None
    cert: str | None = None
    key: str | None = None
    ttl: int | None = None

    @classmethod
    def of(
        cls,
        hosts: str | Iterable[str],
        port: int,
        namespace: str | None,
        tls: bool,
        files: Iterable[File | None],
        ttl: Timeout | None,
    ) -> Self:
        """From the arguments of `EtcdStore`. Raises TypeError and ValueError."""
        endpoints = []
        for host in hosts.split(",") if isinstance(hosts, str) else hosts:
            if not isinstance(host, str):
                raise TypeError(f"each etcd endpoint must be a string, not {type(host).__name__}")
            bare = re.sub(r"(?i)\A\s*https?://", "", host)
            tls |= host.strip().lower().startswith("https://")
            if not net.is_ip(net.bare_host(bare)):
                endpoints.append(checked_address(*net.parse_address(bare, "etcd", port)))
            else:
                endpoints.append(checked_address(bare, port))
        if not endpoints:
            raise ValueError("the list of etcd endpoints is empty")
        cacert, cert, key = (os.path.abspath(os.path.expanduser(path)) if path else None for path in files)
        if key and not cert:
            raise ValueError("key is that of a client's certificate: give cert too")
        if ttl is not None and not 0 < seconds(ttl) <= _LONGEST_TTL:
            raise ValueError(f"ttl must be from 1 to {_LONGEST_TTL:,} seconds, not {ttl}")
        whole = None if ttl is None else math.ceil(seconds(ttl))
        return cls(
            tuple(dict.fromkeys(endpoints)), namespace, bool(tls or cacert or cert), cacert, cert, key, whole
        )

    @classmethod
    def parse(cls, url: str) -> Self:
        """From `etcd://host:port,host:port/JOB?setting=value`. Raises ValueError."""
        scheme, _, rest = url.strip().partition("://")
        rest, _, query = rest.partition("?")
        hosts, _, path = rest.partition("/")
        if scheme.lower() != "etcd" or "#" in url or re.search(r"(?i)(\A|,)\s*https?:\Z", hosts):
            raise ValueError("write an etcd's address as etcd://host:port,host:port/JOB")
        settings = {}
        for setting in filter(None, query.split("&")):
            name, equals, value = setting.partition("=")
            # The setting is not quoted back, as it could hold a secret.
            if (name := name.strip().lower()) not in _SETTINGS or not equals or name in settings:
                raise ValueError(f"an etcd address takes only {'=, '.join(_SETTINGS)}=, once each")
            settings[name] = unquote(value)
        if (path := path.strip("/")) and "namespace" in settings:
            raise ValueError("give an etcd address a path or namespace=, not both")
        protocol = settings.get("protocol", "").strip().lower()
        files = [settings.get(name, "").strip() for name in FILE_SETTINGS]
        if protocol not in ("", "https") and (protocol != "http" or any(files)):
            raise ValueError("protocol= must be https, or http if no certificate is given")
        if not re.fullmatch(r"\d+(\.\d*)?", settings.get("ttl", "0").strip()):
            raise ValueError("ttl= must be a number of seconds")
        namespace = f"/{unquote(path)}" if path else settings.get("namespace")
        ttl = float(settings["ttl"]) if "ttl" in settings else None
        return cls.of(hosts, DEFAULT_PORT, namespace, protocol == "https", files, ttl)

    @property
    def hosts(self) -> str:
        return ",".join(map(str, self.endpoints))

    @property
    def prefix(self) -> str:
        return DEFAULT_NAMESPACE if self.namespace is None else self.namespace

    @property
    def lease_ttl(self) -> int:
        return self.ttl or DEFAULT_TTL

    @property
    def url(self) -> str:
        settings = {name: getattr(self, name) for name in _SETTINGS[1:]}
        if self.tls and not (self.cacert or self.cert):
            settings["protocol"] = "https"
        path = settings.pop("namespace") if re.fullmatch("(/[^/]+)+", self.namespace or "") else ""
        query = "&".join(f"{name}={quote(str(v))}" for name, v in settings.items() if v is not None)
        return f"etcd://{self.hosts}{quote(path)}{query and '?'}{query}"
