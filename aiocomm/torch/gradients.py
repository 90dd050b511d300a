"""Averaging a step's gradients in buckets, while `backward()` still runs.

Every rank reduces the same buckets in the same order, whichever of its parameters got gradients. A
bucket holds copies, so one whose gradients change after it has left, as in a second `backward()`, can
be reduced again.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from aiocomm import blocking

#: With a tag, neither the user's own collectives nor autograd's threads can cross ours.
TAG = "Elastic"
# What a parameter's gradient is. Where ranks differ, the highest counts.
_ABSENT, _SPARSE, _DENSE = range(3)
_ALIGNMENT = 16  # in elements


def _dtype_of(parameter: torch.Tensor) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


class Bucket:
    """One flat tensor, with a view for the gradient of each of `indices`."""

    def __init__(self, indices: Sequence[int], parameters: Sequence[torch.Tensor]) -> None:
        self.indices = list(indices)
        self.parameters = [parameters[index] for index in indices]
        sizes = [-(-each.numel() // _ALIGNMENT) * _ALIGNMENT for each in self.parameters]
        self.flat = torch.zeros(
            sum(sizes), dtype=_dtype_of(self.parameters[0]), device=self.parameters[0].device
        )
        self.views = [
            part.as_strided(each.shape, torch.empty_like(each, device="meta").stride())
            for each, part in zip(self.parameters, self.flat.split(sizes), strict=True)
        ]
        #: The parameters whose gradients it waits for in this step.
        self.awaited: set[int] = set()
        self._packed: list[tuple[torch.Tensor | None, int]] = []

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def pack(self, weight: float, earlier: dict[int, torch.Tensor]) -> None:
        """Fill it with `weight` times each gradient, plus the weighted ones in `earlier`."""
        self._packed = []
        for index, parameter, view in zip(self.indices, self.parameters, self.views, strict=True):
            if (gradient := parameter.grad) is view:
                gradient = parameter.grad = view.clone()
            self._packed.append((gradient, 0 if gradient is None else gradient._version))
            # The gradients of an empty share may be NaN.
            if gradient is None or not weight:
                view.zero_()
            elif gradient.is_sparse:
                view.zero_().add_(gradient, alpha=weight)
            else:
                torch.mul(gradient, weight, out=view)
            if index in earlier:
                view.add_(earlier[index])

    def is_stale(self) -> bool:
        return any(
            parameter.grad is not gradient or (gradient is not None and gradient._version != version)
            for parameter, (gradient, version) in zip(self.parameters, self._packed, strict=True)
        )

    def unpack(self, kinds: Sequence[int]) -> None:
        self._packed = []
        for index, parameter, view in zip(self.indices, self.parameters, self.views, strict=True):
            kind = kinds[index]
            parameter.grad = view if kind == _DENSE else view.to_sparse(1) if kind == _SPARSE else None


class GradientAverager:
    """The buckets of `parameters`, which start as those of `trained`, and one step's work on them."""

    def __init__(
        self,
        parameters: Sequence[torch.Tensor],
        trained: Iterable[int],
        capacity: float,
        compress: str | None,
    ) -> None:
        #: While set, `backward()` sends nothing.
        self.accumulating = False
        self._parameters, self._capacity, self._compress = parameters, capacity, compress
        self._buckets: list[Bucket] = []
        self._bucket_of: dict[int, Bucket] = {}
        self._hooks: dict[int, Any] = {}
        #: The parameters that have had a gradient on this rank. Buckets wait for no others.
        self._seen: set[int] = set()
        self._group: blocking.ProcessGroup | None = None
        self._weight, self._rows, self._ran_backward = 1.0, 0, False
        self._earlier: dict[int, torch.Tensor] = {}
        self._works: list[blocking.Work[Any]] = []
        self._sent = 0
        self._install(self._new_buckets(trained))

    def state_dict(self) -> dict[str, Any]:
        layout = [bucket.indices for bucket in self._buckets]
        return {"layout": layout, "capacity": self._capacity, "compress": self._compress}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._capacity, self._compress = state["capacity"], state["compress"]
        same = state["layout"] == [bucket.indices for bucket in self._buckets]
        self._install(self._buckets if same else [Bucket(each, self._parameters) for each in state["layout"]])

    def close(self) -> None:
        self._group = None
        for hook in self._hooks.values():
            hook.remove()
        self._hooks.clear()

    def begin(self, group: blocking.ProcessGroup) -> None:
        """Start a step, in which the ranks count equally until `weigh` is called."""
        self._group, self._weight, self._rows, self._ran_backward = group, 1 / group.world_size, 0, False
        self._earlier, self._works, self._sent = {}, [], 0
        for bucket in self._buckets:
            bucket.awaited = self._seen.intersection(bucket.indices) if self._seen else set(bucket.indices)

    def weigh(self, own_rows: int, rows: int) -> None:
        """The gradients that follow are of `own_rows` in a batch of `rows`."""
        weight = own_rows / max(rows, 1)
        if self._ran_backward and weight != self._weight:
            for index, parameter in enumerate(self._parameters):
                if parameter.grad is not None and self._weight:
                    weighted = parameter.grad.detach() * self._weight
                    self._earlier[index] = (
                        weighted + self._earlier[index] if index in self._earlier else weighted
                    )
                parameter.grad = None
        self._weight, self._rows = weight, self._rows + rows

    def finish(self, metrics: Sequence[torch.Tensor], also: Sequence[blocking.Work[Any]]) -> None:
        """Give each parameter its average gradient, and average `metrics`, if they and `also` succeed.

        If it raises, no operation is pending and the gradients are undefined.
        """
        assert self._group is not None
        stale = [bucket.is_stale() for bucket in self._buckets[: self._sent]]
        for bucket in self._buckets[self._sent :]:
            self._send(bucket)
            stale.append(False)
        notes = np.array([*map(self._kind, range(len(self._parameters))), *stale, self._rows, -self._rows])
        averages = [
            each.detach() * self._weight if self._weight else torch.zeros_like(each) for each in metrics
        ]
        if averages:
            self._works.append(self._group.allreduce(averages, tag=TAG))
        self._works += [self._group.allreduce(notes, "max", tag=TAG), *also]
        self.wait()
        *agreed, most_rows, fewest_rows = notes.tolist()
        kinds, stale = agreed[: len(self._parameters)], agreed[len(self._parameters) :]
        if most_rows != -fewest_rows:
            raise ValueError(
                f"the ranks gave share() from {-fewest_rows} to {most_rows} rows in this step: "
                "every rank must give it the size of the whole batch"
            )
        added = self._new_buckets(i for i, kind in enumerate(kinds) if kind and i not in self._bucket_of)
        for bucket in [*(each for each, again in zip(self._buckets, stale, strict=True) if again), *added]:
            self._send(bucket)
        self.wait()
        # Only now, so that ranks at the same step always have the same buckets.
        if added:
            self._install(self._buckets + added)
        for bucket in self._buckets:
            bucket.unpack(kinds)
        for metric, average in zip(metrics, averages, strict=True):
            metric.detach().copy_(average)

    def wait(self) -> None:
        """Wait for all the operations under way, and raise the first one's failure."""
        works, self._works = self._works, []
        errors: list[BaseException | None] = [work.exception() for work in works]
        for error in filter(None, errors):
            raise error

    def end(self) -> None:
        """`backward()` sends nothing until the next step."""
        self._group, self._earlier = None, {}

    def _kind(self, index: int) -> int:
        gradient = self._parameters[index].grad if self._weight else None
        if gradient is None and (gradient := self._earlier.get(index)) is None:
            return _ABSENT
        return _SPARSE if gradient.is_sparse else _DENSE

    def _new_buckets(self, indices: Iterable[int]) -> list[Bucket]:
        """In reverse, which is roughly the order in which `backward()` reaches the parameters."""
        layout: list[list[int]] = []
        filling: dict[tuple[torch.dtype, torch.device], tuple[list[int], int]] = {}
        for index in sorted(indices, reverse=True):
            parameter = self._parameters[index]
            key = _dtype_of(parameter), parameter.device
            members, size = filling.pop(key, ([], 0))
            members.append(index)
            if (size := size + parameter.nbytes) < self._capacity:
                filling[key] = members, size
            else:
                layout.append(members)
        layout += (members for members, _ in filling.values())
        return [Bucket(members, self._parameters) for members in layout]

    def _install(self, buckets: list[Bucket]) -> None:
        self._buckets = buckets
        self._bucket_of = {index: bucket for bucket in buckets for index in bucket.indices}
        for index in self._bucket_of.keys() - self._hooks.keys():
            if (parameter := self._parameters[index]).requires_grad:
                hook = functools.partial(self._on_gradient, index)
                self._hooks[index] = parameter.register_post_accumulate_grad_hook(hook)

    def _on_gradient(self, index: int, _: torch.Tensor) -> None:
        self._ran_backward = True
        if self._group is None or self.accumulating or (bucket := self._bucket_of.get(index)) is None:
            return
        self._seen.add(index)
        bucket.awaited.discard(index)
        while self._sent < len(self._buckets) and not self._buckets[self._sent].awaited:
            self._send(self._buckets[self._sent])
            self._sent += 1

    def _send(self, bucket: Bucket) -> None:
        assert self._group is not None
        bucket.pack(self._weight, self._earlier)
        compress = self._compress if bucket.flat.is_floating_point() else None
        options: dict[str, Any] = {"compress": compress} if compress else {}
        self._works.append(self._group.allreduce(bucket.flat, tag=TAG, **options))
