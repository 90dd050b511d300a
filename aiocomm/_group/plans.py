"""Repeats a call on NumPy arrays without describing it again.

Once a call has passed its checks, all that they found follows from the dtype and the shape. Only the
flags and the addresses of the next call's arrays are still open. Where those are unusual the answer
here is None, and the `Describer` accepts the call or says what is wrong with it.
"""

from __future__ import annotations

from typing import Any

import msgspec
import numpy as np
from numpy import frombuffer, may_share_memory, ndarray

from aiocomm._arrays import View
from aiocomm._diagnostics import Signature
from aiocomm._engine.lane import Algorithm
from aiocomm._engine.receiving import Receive
from aiocomm._engine.sending import Send
from aiocomm._group.requests import Request

CAPACITY = 1024

_BYTE = np.dtype(np.uint8)
_PEER_TYPES = (int, type(None))  # 1.0 would find the plan for 1


class Plan(msgspec.Struct):
    signature: Signature
    algorithm: Algorithm | None
    #: Of the result, where that is another array.
    shape: tuple[int, ...]


class Plans:
    def __init__(self) -> None:
        #: By the method's name, its reduction or peer as the caller wrote it, the dtype and the shape.
        self.known: dict[tuple[str, object, np.dtype[Any], tuple[int, ...]], Plan] = {}

    def keep(
        self, detail: object, given: View | None, request: Request, shape: tuple[int, ...] = ()
    ) -> Request:
        """Remember `request`, if it is for an ndarray that stays with the CPU engine. Gives it back."""
        if given is None or given.owner is not given.host or not given.plain or request.operation is not None:
            return request
        if given.dtype.category != "opaque":  # such dtypes can be equal and yet have different signatures
            if len(self.known) >= CAPACITY:
                self.known.clear()
            key = (request.signature.op, detail, given.dtype.storage, given.shape)
            self.known[key] = Plan(request.signature, request.algorithm, shape)
        return request

    def apart(self, op: str, reduction: object, x: Any, out: Any) -> Request | None:
        """A collective without a root, from `x` to another array."""
        if (
            type(x) is not ndarray
            or not x.flags.carray
            or (plan := self.known.get((op, reduction, x.dtype, x.shape))) is None
        ):
            return None
        if out is None:
            out = np.empty(plan.shape, x.dtype)
        elif (
            type(out) is not ndarray
            or not out.flags.carray
            or out.dtype is not x.dtype
            or out.shape != plan.shape
            or may_share_memory(x, out)
        ):
            return None
        ends = frombuffer(x, _BYTE), frombuffer(out, _BYTE)
        return Request(plan.signature, plan.algorithm, ends, out)

    def with_peer(self, op: str, x: Any, peer: Any) -> Request | None:
        """A broadcast, a send or a receive."""
        if (
            type(x) is not ndarray
            or not x.flags.carray
            or type(peer) not in _PEER_TYPES
            or (plan := self.known.get((op, peer, x.dtype, x.shape))) is None
        ):
            return None
        signature, data = plan.signature, frombuffer(x, _BYTE)
        if op == "broadcast":
            return Request(signature, plan.algorithm, (data, data), x)
        if op == "send":
            return Request(signature, None, None, None, None, None, Send(peer, signature.digest, data))
        return Request(signature, None, None, x, None, None, Receive(peer, signature.digest, data))
