"""Averaging a step's gradients in buckets, while `backward()` still runs.

Each gradient is weighted and added into its bucket as soon as it is made, and its memory is freed. Every
rank reduces the same buckets in the same order, whichever of its parameters got gradients. One that comes
after its bucket has left, as in a second `backward()`, is reduced in a second round.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from aiocomm import blocking
from aiocomm._arrays import Compression
from aiocomm._compat import Lock

#: For what ranks issue at different points, or from autograd's threads, so that it crosses no other call.
TAG = "Elastic"
# What a parameter's gradient is. Where ranks differ, the highest counts.
_ABSENT, _SPARSE, _DENSE = range(3)
_ALIGNMENT = 16  # in elements


def _dtype_of(parameter: torch.Tensor) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


@functools.lru_cache(64)
def _factor(weight: float, dtype: torch.dtype) -> torch.Tensor:
    """torch takes four times as long to multiply a small tensor by a Python number."""
    return torch.tensor(weight, dtype=torch.promote_types(dtype, torch.float32), device="cpu")


class GradientSlot:
    """One parameter's place in a bucket, and what the present step has put there."""

    def __init__(self, index: int, parameter: torch.Tensor) -> None:
        self.index, self.parameter = index, parameter
        self.bucket: Bucket | None = None
        self.view: torch.Tensor = None
        #: The same memory as the parameter's `grad`. Its version counter shows only others' writes.
        self.alias: torch.Tensor = None
        self.kind = _ABSENT
        self.filled = False
        #: Once filled, what `grad` is, and its version, unless the program has changed it.
        self._expected: tuple[torch.Tensor | None, int] = None, 0

    def place(self, bucket: Bucket, view: torch.Tensor) -> None:
        self.bucket, self.view, self.alias = bucket, view, view.data

    def add(self, weight: float) -> None:
        """Move `weight` times the parameter's gradient into the bucket."""
        gradient, view = self.parameter.grad, self.view
        # The gradients of an empty share may be NaN.
        if gradient is None or not weight:
            if not self.filled:
                view.zero_()
        elif self.filled or gradient.is_sparse or gradient.requires_grad:
            self.note(gradient)
            (view if self.filled else view.zero_()).add_(gradient.detach(), alpha=weight)
        else:
            self.kind = _DENSE
            torch.mul(gradient, _factor(weight, gradient.dtype), out=view)
        self.filled = True
        self.show(None if gradient is None else self.alias)

    def note(self, gradient: torch.Tensor) -> None:
        self.kind = max(self.kind, _SPARSE if gradient.is_sparse else _DENSE)

    def show(self, gradient: torch.Tensor | None) -> None:
        self.parameter.grad = gradient
        self._expected = gradient, 0 if gradient is None else gradient._version

    def check_untouched(self) -> None:
        gradient, version = self._expected
        if self.parameter.grad is not gradient or (gradient is not None and gradient._version != version):
            raise RuntimeError(
                "a gradient was changed between backward() and job.sync(), while it was being averaged: "
                "clip and unscale under `if job.sync():`, and call zero_grad() before backward()"
            )


class Bucket:
    """One flat tensor that holds the gradients of `slots`."""

    def __init__(self, slots: Sequence[GradientSlot]) -> None:
        self.slots, first = slots, slots[0].parameter
        sizes = [-(-slot.parameter.numel() // _ALIGNMENT) * _ALIGNMENT for slot in slots]
        self.flat = torch.zeros(sum(sizes), dtype=_dtype_of(first), device=first.device)
        self.views = [
            part.as_strided(slot.parameter.shape, torch.empty_like(slot.parameter, device="meta").stride())
            for slot, part in zip(slots, self.flat.split(sizes), strict=True)
        ]
        #: The slots that it waits for in this step.
        self.awaited: set[GradientSlot] = set()
        self.sent = False


class GradientAverager:
    """The buckets of `parameters`, at first only of those in `trained`, and one step's work on them."""

    def __init__(
        self,
        parameters: Sequence[torch.Tensor],
        trained: Iterable[int],
        capacity: float,
        compress: Compression | None,
    ) -> None:
        #: While set, `backward()` sends nothing.
        self.accumulating = False
        self._slots = [GradientSlot(*each) for each in enumerate(parameters)]
        self._capacity, self._compress = capacity, compress
        self._buckets: list[Bucket] = []
        #: The slots that have had a gradient on this rank. Buckets wait for no others.
        self._seen: set[GradientSlot] = set()
        self._group: blocking.ProcessGroup | None = None
        self._weight, self._rows, self._carrying = 1.0, 0, False
        #: Weighted gradients that have no bucket, or have missed it.
        self._late: dict[GradientSlot, torch.Tensor] = {}
        self._works: list[blocking.Work[Any]] = []
        self._sent = 0
        self._lock = Lock()  # Autograd has a thread for each device.
        self._hooks: list[Any] = []
        for slot in self._slots:
            if slot.parameter.is_floating_point() or slot.parameter.is_complex():
                self._hook(slot)
        self._install(self._new_buckets(self._slots[index] for index in trained))

    def state_dict(self) -> dict[str, Any]:
        layout = [[slot.index for slot in bucket.slots] for bucket in self._buckets]
        return {"layout": layout, "capacity": self._capacity, "compress": self._compress}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._capacity, self._compress = state["capacity"], state["compress"]
        if state["layout"] != self.state_dict()["layout"]:
            self._buckets = []
            for slot in self._slots:
                slot.bucket = slot.view = slot.alias = None
            self._install([Bucket([self._slots[index] for index in each]) for each in state["layout"]])

    def set_gradients(self, gradients: Sequence[torch.Tensor | bool]) -> None:
        """True stands for zeros, and False for None. No operation may be pending."""
        for slot, gradient in zip(self._slots, gradients, strict=True):
            if gradient is False or slot.bucket is None:
                slot.parameter.grad = None
            else:
                slot.view.zero_().add_(0 if gradient is True else gradient)
                slot.parameter.grad = slot.alias

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def begin(self, group: blocking.ProcessGroup, *, carrying: bool) -> None:
        """Start a step, in which the ranks count equally until `weigh` is called.

        With `carrying`, it may add to the last step's gradients, which all ranks have alike.
        """
        self._group, self._weight, self._rows, self._carrying = group, 1 / group.world_size, 0, carrying
        self._works, self._sent = [], 0
        for slot in self._slots:
            slot.kind, slot.filled = _ABSENT, False
        for bucket in self._buckets:
            bucket.awaited = self._seen.intersection(bucket.slots) if self._seen else set(bucket.slots)
            bucket.sent = False

    def weigh(self, own_rows: int, rows: int) -> None:
        """The gradients that follow are of `own_rows` in a batch of `rows`."""
        self._weight, self._rows = own_rows / max(rows, 1), self._rows + rows

    def finish(self, metrics: Sequence[torch.Tensor], also: Sequence[blocking.Work[Any]]) -> None:
        """Give each parameter its average gradient, and average `metrics`, if they and `also` succeed.

        After a failure of the group, no operation is pending and the gradients are undefined.
        """
        group, slots = self._group, self._slots
        assert group is not None
        for slot in slots:
            if slot.filled:
                slot.check_untouched()
            elif slot.bucket is None and slot.parameter.grad is not None:
                self._add_late(slot)
        for bucket in self._buckets[self._sent :]:
            self._send(bucket)
        summary = np.zeros(2 * len(slots) + 2, np.int64)
        summary[: len(slots)] = [slot.kind for slot in slots]
        summary[-2:] = self._rows, -self._rows
        for slot in self._late:
            summary[len(slots) + slot.index] = True
        averages = [
            each.detach() * self._weight if self._weight else torch.zeros_like(each) for each in metrics
        ]
        if averages:
            self._works.append(group.allreduce(averages))
        self._works += [group.allreduce(summary, "max"), *also]
        self._wait()
        *agreed, most_rows, fewest_rows = summary.tolist()
        kinds, late = agreed[: len(slots)], agreed[len(slots) :]
        if most_rows != -fewest_rows:
            raise ValueError(
                f"the ranks gave share() from {-fewest_rows} to {most_rows} rows in this step: "
                "every rank must give it the size of the whole batch"
            )
        if any(late):
            self._reduce_late([slot for slot, is_late in zip(slots, late, strict=True) if is_late])
        for slot, kind in zip(slots, kinds, strict=True):
            gradient = slot.alias if kind == _DENSE else slot.view.to_sparse(1) if kind == _SPARSE else None
            if slot.parameter.grad is not gradient:
                slot.parameter.grad = gradient
        for metric, average in zip(metrics, averages, strict=True):
            metric.detach().copy_(average)

    def end(self) -> None:
        """`backward()` is left alone until the next step."""
        self._group, self._late = None, {}

    def _hook(self, slot: GradientSlot) -> None:
        # A frozen parameter takes no hooks, but keeps them for when it is unfrozen.
        parameter, requires_grad = slot.parameter, slot.parameter.requires_grad
        parameter.requires_grad_(True)
        self._hooks += [
            parameter.register_hook(functools.partial(self._before_gradient, slot)),
            parameter.register_post_accumulate_grad_hook(functools.partial(self._after_gradient, slot)),
        ]
        parameter.requires_grad_(requires_grad)

    def _before_gradient(self, slot: GradientSlot, _: torch.Tensor) -> None:
        """Keep autograd from adding an unweighted gradient to what the bucket has already."""
        if self._group is None:
            return
        if slot.filled:
            slot.check_untouched()
            slot.show(None)
        elif self._carrying and self._is_carried(slot):
            slot.add(1 / self._group.world_size)
            slot.show(None)

    def _after_gradient(self, slot: GradientSlot, _: torch.Tensor) -> None:
        if self._group is None:
            return
        with self._lock:
            self._seen.add(slot)
            if (bucket := slot.bucket) is None or bucket.sent:
                return self._add_late(slot)
            slot.add(self._weight)
            if self.accumulating:
                return
            bucket.awaited.discard(slot)
            if not bucket.awaited:
                # Nothing is left to overlap with the last bucket, so `finish` sends that.
                while self._sent < len(self._buckets) - 1 and not self._buckets[self._sent].awaited:
                    self._send(self._buckets[self._sent])

    def _is_carried(self, slot: GradientSlot) -> bool:
        return self._carrying and slot.bucket is not None and slot.parameter.grad is slot.alias

    def _add_late(self, slot: GradientSlot) -> None:
        if self._weight and (gradient := slot.parameter.grad) is not None:
            slot.note(gradient)
            weighted = gradient.detach().to_dense() * self._weight
            self._late[slot] = self._late[slot].add_(weighted) if slot in self._late else weighted
        slot.filled = True
        slot.show(slot.alias)

    def _send(self, bucket: Bucket) -> None:
        assert self._group is not None
        for slot in bucket.slots:
            if not slot.filled:
                slot.add(1 / self._group.world_size if self._is_carried(slot) else self._weight)
        bucket.sent, self._sent = True, self._sent + 1
        self._reduce(bucket, None if bucket is self._buckets[-1] else TAG)

    def _reduce(self, bucket: Bucket, tag: str | None) -> None:
        assert self._group is not None
        if self._compress and bucket.flat.is_floating_point():
            # As a tree, so that no parameter's gradient is rounded on the scale of its neighbour's.
            self._works.append(self._group.allreduce(bucket.views, tag=tag, compress=self._compress))
        else:
            self._works.append(self._group.allreduce(bucket.flat, tag=tag))

    def _reduce_late(self, slots: list[GradientSlot]) -> None:
        extra = self._new_buckets(slot for slot in slots if slot.bucket is not None)
        added = self._new_buckets(slot for slot in slots if slot.bucket is None)
        for bucket in extra + added:
            for slot, view in zip(bucket.slots, bucket.views, strict=True):
                if slot in self._late:
                    view.copy_(self._late[slot])
            self._reduce(bucket, None)
        self._wait()
        for bucket in extra:
            for slot, view in zip(bucket.slots, bucket.views, strict=True):
                slot.view.add_(view)
        # Only now, so that ranks at the same step always have the same buckets.
        self._install(added)

    def _wait(self) -> None:
        works, self._works = self._works, []
        for error in [work.exception() for work in works]:
            if error is not None:
                raise error

    def _new_buckets(self, slots: Iterable[GradientSlot]) -> list[Bucket]:
        """In reverse, which is roughly the order in which `backward()` reaches the parameters."""
        full: list[list[GradientSlot]] = []
        filling: dict[tuple[torch.dtype, torch.device], tuple[list[GradientSlot], int]] = {}
        for slot in reversed(list(slots)):
            key = _dtype_of(slot.parameter), slot.parameter.device
            members, size = filling.pop(key, ([], 0))
            members.append(slot)
            if (size := size + slot.parameter.nbytes) < self._capacity:
                filling[key] = members, size
            else:
                full.append(members)
        return [Bucket(members) for members in (*full, *(members for members, _ in filling.values()))]

    def _install(self, buckets: list[Bucket]) -> None:
        self._buckets += buckets
        for bucket in buckets:
            for slot, view in zip(bucket.slots, bucket.views, strict=True):
                slot.place(bucket, view)
