"""One rank's copy of the training state: undoing a failed step, and catching up with another rank."""

from __future__ import annotations

import hashlib
import itertools
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from aiocomm import blocking
from aiocomm._arrays import Compression
from aiocomm._errors import RendezvousError
from aiocomm.torch.gradients import TAG, GradientAverager


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


def _unique(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return list({id(tensor): tensor for tensor in tensors}.values())


def optimized_by(optimizer: torch.optim.Optimizer) -> Iterable[torch.Tensor]:
    return itertools.chain.from_iterable(group["params"] for group in optimizer.param_groups)


class Replica:
    """The model, which is first among `objects`, and all that changes with it from step to step."""

    def __init__(self, objects: Sequence[Stateful], capacity: float, compress: Compression | None) -> None:
        #: How many steps are done, and how often optimizers have stepped in them.
        self.step = self.updates = 0
        #: Which rank's initial state this descends from. None in a newcomer that has been sent none.
        self.origin: int | None = None
        #: An optimizer has yet to use the gradients, so they are part of the state.
        self.keeps_gradients = False
        self.optimizers = [each for each in objects if isinstance(each, torch.optim.Optimizer)]
        self._objects = objects
        modules = [each for each in objects if isinstance(each, torch.nn.Module)]
        owned = _unique(itertools.chain.from_iterable(module.parameters() for module in modules))
        optimized = _unique(itertools.chain.from_iterable(map(optimized_by, self.optimizers)))
        self.parameters = _unique(owned + optimized)
        self._loose = self.parameters[len(owned) :]
        # Modules may assign new tensors to their buffers, so these are looked up anew each time.
        self._buffer_owners = [
            each
            for module in modules
            for each in module.modules()
            if any(map(id, each.buffers(recurse=False)))
        ]
        wanted = {*map(id, modules[0].parameters()), *map(id, optimized)}
        trained = [i for i, each in enumerate(self.parameters) if each.requires_grad and id(each) in wanted]
        self.averager = GradientAverager(self.parameters, trained, capacity, compress)
        self._buffers_before: list[torch.Tensor] = []
        self._gradients_before: list[torch.Tensor | bool] = []

    # One step

    def begin_step(self, group: blocking.ProcessGroup) -> None:
        self._buffers_before = [buffer.detach().clone() for buffer in self._buffers()]
        self._gradients_before = self._gradients()
        self.averager.begin(group, carrying=self.keeps_gradients)

    def finish_step(self, group: blocking.ProcessGroup, metrics: Sequence[torch.Tensor]) -> None:
        """Average the gradients and take rank 0's buffers, or raise."""
        buffers = self._buffers()
        copies = [each.detach() if group.rank == 0 else torch.empty_like(each) for each in buffers]
        self.averager.finish(metrics, [group.broadcast(copies)] if buffers else [])
        if group.rank != 0:
            _copy(buffers, copies)
        self.step += 1

    def undo_step(self) -> None:
        _copy(self._buffers(), self._buffers_before)
        self.averager.set_gradients(self._gradients_before)

    def _buffers(self) -> list[torch.Tensor]:
        return _unique(each for module in self._buffer_owners for each in module.buffers(recurse=False))

    def _gradients(self) -> list[torch.Tensor | bool]:
        """Without `keeps_gradients`, only which exist: an optimizer skips None, but not zeros."""
        if self.keeps_gradients:
            return [each.grad is not None and each.grad.detach().clone() for each in self.parameters]
        return [each.grad is not None and not each.grad.is_sparse for each in self.parameters]

    # Catching up

    def restore(self, group: blocking.ProcessGroup, allow_pickle: bool) -> None:
        """Bring every rank to the most advanced one's state. A failure never leaves it half loaded."""
        has_state = self.origin is not None
        own = np.array([has_state, self.step * has_state, -(self.origin or 0), self._structure()])
        rows = group.allgather(own).result().tolist()
        best = max(rows, key=lambda row: row[:3])
        if not best[0]:
            raise RendezvousError(
                f"every rank of group {group.name!r} that had the training state is gone: "
                "start the job again from a checkpoint"
            )
        if own[3] != best[3]:
            raise ValueError(
                f"rank {group.rank} gave Elastic another model or objects than rank {rows.index(best)}: "
                "their number, and the parameters' shapes, dtypes and memory formats, must be the same"
            )
        ready = [rank for rank, row in enumerate(rows) if row == best]
        behind = [rank for rank, row in enumerate(rows) if row != best and row[3] == best[3]]
        # Each rank that has the state sends it to one that has not, so their number doubles every round.
        while behind:
            pairs = list(zip(ready, behind, strict=False))
            for source, target in pairs:
                if group.rank == source:
                    self._send(group, self._state(), target, allow_pickle)
                elif group.rank == target:
                    self._load(self._receive(group, len(self._objects) + 1, source, allow_pickle))
            ready, behind = ready + behind[: len(pairs)], behind[len(pairs) :]

    def check_sendable(self, group: blocking.ProcessGroup, allow_pickle: bool) -> None:
        """Raise now, and not when the first newcomer comes, if some state cannot be sent."""
        for each in self._objects:
            if not isinstance(each, torch.nn.Module | torch.optim.Optimizer):
                sending = group.send_object(each.state_dict(), group.rank, allow_pickle=allow_pickle, tag=TAG)
                self._receive(group, 1, group.rank, allow_pickle)
                sending.result()

    def _structure(self) -> int:
        tensors = [(each.shape, each.stride(), each.dtype, each.device.type) for each in self.parameters]
        text = repr((len(self._objects), len(self._buffers()), tensors))
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest())

    def _send(self, group: blocking.ProcessGroup, parts: list[Any], target: int, allow_pickle: bool) -> None:
        # An object's arrays arrive in one allocation, which an optimizer keeps, so each goes by itself.
        for part in parts:
            group.send_object(part, target, allow_pickle=allow_pickle, tag=TAG).result()

    def _receive(
        self, group: blocking.ProcessGroup, count: int, source: int, allow_pickle: bool
    ) -> list[Any]:
        return [group.recv_object(source, allow_pickle=allow_pickle, tag=TAG).result() for _ in range(count)]

    def _state(self) -> list[Any]:
        states = [each.state_dict() for each in self._objects]
        saved = {each.data_ptr() for state in states for each in _tensors_in(state)}
        rest = {
            "counts": (self.step, self.updates, self.origin, self.keeps_gradients),
            "averager": self.averager.state_dict(),
            # A module's state_dict has the versions of its submodules in an attribute.
            "versions": [getattr(state, "_metadata", None) for state in states],
            "requires_grad": [each.requires_grad for each in self.parameters],
            "gradients": [_dense(each) for each in self._gradients()],
            "unsaved": [None if each.data_ptr() in saved else each.detach() for each in self._unsaved()],
        }
        return [*states, rest]

    def _load(self, parts: list[Any]) -> None:
        *states, rest = parts
        for each, state, versions in zip(self._objects, states, rest["versions"], strict=True):
            if versions is not None:
                state = OrderedDict(state)
                vars(state)["_metadata"] = versions
            each.load_state_dict(state)
        for optimizer in self.optimizers:
            _match_layouts(optimizer)
        for tensor, value in zip(self._unsaved(), rest["unsaved"], strict=True):
            if value is not None:
                _copy([tensor], [value])
        for parameter, requires_grad in zip(self.parameters, rest["requires_grad"], strict=True):
            parameter.requires_grad_(requires_grad)
        self.averager.load_state_dict(rest["averager"])
        self.averager.set_gradients(rest["gradients"])
        self.step, self.updates, self.origin, self.keeps_gradients = rest["counts"]

    def _unsaved(self) -> list[torch.Tensor]:
        """What may be in no state_dict: buffers, and parameters that only an optimizer holds."""
        return self._buffers() + self._loose


def _tensors_in(state: Any) -> list[torch.Tensor]:
    values = state.values() if isinstance(state, dict) else ()
    return [each for each in values if isinstance(each, torch.Tensor)]


def _dense(gradient: torch.Tensor | bool) -> torch.Tensor | bool:
    return gradient if isinstance(gradient, bool) else gradient.to_dense()


@torch.no_grad()  # type: ignore[untyped-decorator]
def _copy(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        if target.shape == source.shape:
            target.copy_(source)
        else:
            target.set_(source.to(target.device, copy=True))


def _match_layouts(optimizer: torch.optim.Optimizer) -> None:
    """Tensors arrive contiguous. Beside a channels-last parameter, kernels would round them differently."""
    for parameter, state in optimizer.state.items():
        for name, value in state.items() if isinstance(parameter, torch.Tensor) else ():
            alike = isinstance(value, torch.Tensor) and value.shape == parameter.shape and not value.is_sparse
            if alike and value.stride() != parameter.stride():
                state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
