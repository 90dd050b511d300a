"""`Elastic`: data-parallel training that goes on while ranks die, leave and join."""

from __future__ import annotations

import contextlib
import enum
import logging
import numbers
import operator
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType, TracebackType
from typing import Any, Self

import numpy as np
import torch

from aiocomm import blocking
from aiocomm._arrays import Compression, compression_of
from aiocomm._errors import AbortedError, CommError, MismatchError, RendezvousError
from aiocomm.torch.replica import Replica, Stateful, optimized_by

_log = logging.getLogger("aiocomm")

#: A step that fails this often while every rank stays will not succeed the next time either.
_MOST_ATTEMPTS = 5


class StepPhase(enum.Enum):
    BETWEEN = enum.auto()
    OPEN = enum.auto()
    SYNCED = enum.auto()
    FAILED = enum.auto()


class Elastic:
    """Trains replicas of `model` so that the result is one process's, whoever dies, leaves or joins.

        with Elastic(model, optimizer, scheduler) as job:
            for step in job.steps(1000):
                x, y = batch(step)
                rows = job.share(len(x))
                optimizer.zero_grad()
                loss(model(x[rows]), y[rows]).backward()
                if job.sync():
                    optimizer.step()
                    scheduler.step()

    Making one joins the group, and the end of its `with` block closes that.

    Args:
        model: The module to train, on its final device and not wrapped in DDP.
        optimizer, scheduler, *others: Anything with `state_dict` and `load_state_dict` that newcomers
            need, or None. Change these only after `sync` has given True.
        compress: How gradients may be rounded between hosts, as for `allreduce`.
        bucket_cap_mb: How many MiB of gradients are sent together during `backward()`. By default 4 on
            the CPU, and 25 on a GPU.
        allow_pickle: Whether a state may hold objects that only pickle can send.
        **options: The arguments of `init_process_group`.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: Stateful | None = None,
        scheduler: Stateful | None = None,
        *others: Stateful | None,
        compress: Compression | None = None,
        bucket_cap_mb: float | None = None,
        allow_pickle: bool = False,
        **options: Any,
    ) -> None:
        self._objects = [model, *(each for each in (optimizer, scheduler, *others) if each is not None)]
        _check(self._objects, bucket_cap_mb)
        compress = compression_of(compress)
        device = next((each.device for each in model.parameters() if each.is_cuda), None)
        bucket_cap_mb = bucket_cap_mb or (4 if device is None else 25)
        self._replica = replica = Replica(self._objects, float(bucket_cap_mb) * 2**20, compress)
        self._allow_pickle, self._options = allow_pickle, options
        self._phase = StepPhase.BETWEEN
        #: The generation in which this rank last compared its state with the others'.
        self._restored: int | None = None
        self._failure: CommError | None = None
        self._attempts = 0
        self._started = self._checked_in = self._stopping = self._stopped = self._last_to_leave = False
        self._must_undo = False
        self._stepped: set[int] = set()
        self._known = set(map(id, replica.parameters))
        if device is not None:
            options.setdefault("device", str(device))
        for scaler in self._objects:
            # It makes its tensors at its first scale(), which a rank with an empty share may never call.
            if isinstance(scaler, torch.amp.GradScaler):
                scaler.scale(torch.zeros((), device=device))
        with contextlib.ExitStack() as undo:
            undo.callback(replica.averager.close)
            self._group = blocking.init_process_group(**options)
            undo.push(self._close_group)
            replica.origin = self.rank if self._group.generation == 0 else None
            for each in replica.optimizers:
                undo.callback(each.register_step_pre_hook(self._before_update).remove)
            undo.enter_context(_noting_sigterm(self.stop))
            self._resources: contextlib.ExitStack | None = undo.pop_all()

    @property
    def group(self) -> blocking.ProcessGroup:
        """The present group, for collectives of your own."""
        return self._group

    @property
    def rank(self) -> int:
        """This rank's present number. It can change between steps."""
        return self._group.rank

    @property
    def world_size(self) -> int:
        """The present number of ranks. It can change between steps."""
        return self._group.world_size

    @property
    def step(self) -> int:
        """How many steps are done. A step counts once `sync` has given True."""
        return self._replica.step

    @property
    def stopped(self) -> bool:
        """Whether this rank has left the job, after SIGTERM or `stop`."""
        return self._stopped

    @property
    def should_save(self) -> bool:
        """True on the one rank that should save: rank 0, unless it has left and others train on."""
        return self.rank == 0 and (self._last_to_leave or not self._stopped)

    def steps(self, total: int) -> Iterator[int]:
        """Give each step's number until `total` are done, counting from the start of the job.

        A step that fails comes again. Between steps it recovers, lets newcomers in, and brings every rank
        to the state and step of the most advanced. After SIGTERM it leaves the job and ends.
        """
        return self._steps(_whole("total", total))

    def share(self, rows: int) -> slice:
        """This rank's part of a batch of `rows`, which every rank must give alike. It may be empty.

        The gradients that follow count in proportion to it, so the loss must be a mean over its rows.
        """
        each, extra = divmod(_whole("rows", rows), self.world_size)
        start = self.rank * each + min(self.rank, extra)
        own = each + (self.rank < extra)
        if self._phase is StepPhase.OPEN:
            self._replica.averager.weigh(own, rows)
        return slice(start, start + own)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Within it, `backward()` only accumulates. A later `backward()`, or `sync`, sends the sum."""
        averager = self._replica.averager
        before, averager.accumulating = averager.accumulating, True
        try:
            yield
        finally:
            averager.accumulating = before

    def sync(self, *metrics: torch.Tensor) -> bool:
        """Wait until every parameter has its average gradient. Call it once in each step, on every rank.

        It gives False after a failure. Then change nothing: the step comes again.

        Args:
            metrics: Float tensors, such as the loss, to replace with their averages in the same way.
        """
        if self._phase is not StepPhase.OPEN:
            raise RuntimeError(
                "call sync() once in each step of `for step in job.steps(...)`, after backward()"
            )
        if not all(isinstance(each, torch.Tensor) and each.is_floating_point() for each in metrics):
            raise TypeError("sync() averages only float tensors, such as the loss")
        replica, self._phase = self._replica, StepPhase.FAILED
        try:
            # If the program has recovered the group itself, this rank's share is out of date.
            if self._restored == self._group.generation:
                replica.finish_step(self._group, metrics)
                self._phase, self._attempts = StepPhase.SYNCED, 0
                return True
        except MismatchError:
            raise
        except CommError as error:
            self._failure = error
        finally:
            replica.averager.end()
        return False

    def stop(self) -> None:
        """Leave the job after the present step, as on SIGTERM. Any thread or signal handler may call it."""
        self._stopping = True

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint for `torch.save`: the step, and the state of the model and each other object."""
        return {"step": self.step, "objects": [each.state_dict() for each in self._objects]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from `state`, which `state_dict` gave. Call it before `steps`, on any of the ranks.

        A newcomer may call it too, and still gets the running job's state.
        """
        if self._started:
            raise RuntimeError(
                "load a checkpoint before the first steps(), or the ranks could come to differ"
            )
        if len(state["objects"]) != len(self._objects):
            raise ValueError(
                f"the checkpoint has {len(state['objects'])} objects, but Elastic has {len(self._objects)}"
            )
        for each, its_state in zip(self._objects, state["objects"], strict=True):
            each.load_state_dict(its_state)
        self._replica.step = state["step"]

    def close(self) -> None:
        """Close the group, and take the hooks off the model and the optimizer. Repeatable."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        resources, self._resources = self._resources, None
        if resources is not None:
            resources.__exit__(kind, error, traceback)

    def _close_group(self, *exception: Any) -> None:
        # A peer's death after the last step takes nothing from this rank's result.
        with contextlib.suppress(CommError):
            self._group.__exit__(*exception)

    def _steps(self, total: int) -> Iterator[int]:
        replica = self._replica
        if self._phase is not StepPhase.BETWEEN:
            raise RuntimeError("steps() was called inside a step of another steps() loop")
        while not self._stopped:
            if self._resources is None:
                raise RuntimeError("this Elastic is closed: call steps() inside its `with` block")
            if not self._checked_in:
                try:
                    self._between_steps()
                except BaseException as error:
                    # The others must not wait for a rank that will never take another step.
                    self.__exit__(type(error), error, error.__traceback__)
                    raise
            if self._stopped or replica.step >= total:
                return
            self._checked_in, self._phase = False, StepPhase.OPEN
            self._stepped.clear()
            replica.begin_step(self._group)
            try:
                yield replica.step
                if self._phase is StepPhase.OPEN:
                    self.sync()
            finally:
                self._end_step()

    def _end_step(self) -> None:
        replica, phase, self._phase = self._replica, self._phase, StepPhase.BETWEEN
        if phase is StepPhase.SYNCED:
            replica.keeps_gradients = len(self._stepped) < len(replica.optimizers)
            return
        self._must_undo = True
        if phase is StepPhase.OPEN:
            # The ranks may have sent different numbers of buckets, which only a recovery clears.
            self._failure = AbortedError("the loop over steps() was left in the middle of a step")
            replica.averager.end()

    def _between_steps(self) -> None:
        """Return once this rank has left, or all have one state and nobody waits to join or leave."""
        first, self._started = not self._started, True
        while not (self._checked_in or self._stopped):
            try:
                if self._failure is not None:
                    self._recover(self._failure)
                if self._must_undo:  # Only now has a GPU surely stopped writing the gradients.
                    self._replica.undo_step()
                    self._must_undo = False
                if first and self.world_size == 1:
                    self._replica.check_sendable(self._group, self._allow_pickle)
                if self._restored != (generation := self._group.generation):
                    self._replica.restore(self._group, self._allow_pickle)
                    self._restored = generation
                self._check_in()
            except MismatchError:
                raise
            except RendezvousError as error:
                self._rejoin(error)
            except CommError as error:
                self._failure = error

    def _check_in(self) -> None:
        group, stopping = self._group, self._stopping
        own = np.array([stopping, group.newcomers_waiting, self._replica.updates])
        leaving, waiting, updates = zip(*group.allgather(own).result().tolist(), strict=True)
        if min(updates) != max(updates):
            raise RuntimeError(
                f"rank {updates.index(max(updates))} has called optimizer.step() more often than rank "
                f"{updates.index(min(updates))}, so their weights differ. Whatever depends on sync() must "
                "run on every rank, also on one whose share is empty"
            )
        if stopping:
            group.leave().result()
            self._stopped, self._last_to_leave = True, all(leaving)
        elif any(leaving) or any(waiting):
            group.admit(self.step).result()
        self._checked_in = self._restored == group.generation

    def _recover(self, failure: CommError) -> None:
        if self._attempts >= _MOST_ATTEMPTS:
            raise RuntimeError(
                f"step {self.step} has failed {self._attempts} times, though no rank was lost: {failure}"
            ) from failure
        membership = self._group.recover(progress=self.step).result()
        self._failure, self._attempts = None, 0 if membership.lost else self._attempts + 1

    def _rejoin(self, error: RendezvousError) -> None:
        """The others have gone on without this rank, which was stopped or cut off."""
        if self._replica.origin is None or isinstance(error, CommError):
            raise error
        _log.warning("joining again at step %d: %s", self.step, error)
        self._close_group(None, None, None)
        if self._stopping:
            self._stopped = True
            return
        try:
            self._group = blocking.init_process_group(**{**self._options, "join": True})
        except (CommError, RendezvousError) as failure:
            raise error from failure
        # Even at the same step its weights may differ, as the others may have taken that step again.
        self._replica.origin = self._restored = self._failure = None

    def _before_update(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if self._phase is StepPhase.BETWEEN:
            return
        if self._phase is not StepPhase.SYNCED:
            raise RuntimeError("the gradients are not averaged: call optimizer.step() only `if job.sync():`")
        if not self._known.issuperset(map(id, optimized_by(optimizer))):
            raise RuntimeError("the optimizer has a parameter that did not exist when Elastic was made")
        self._replica.updates += 1
        self._stepped.add(id(optimizer))


def _whole(name: str, value: int) -> int:
    if not hasattr(value, "__index__") or (isinstance(value, torch.Tensor | np.ndarray) and value.ndim):
        raise TypeError(f"{name} must be an integer, such as len(batch), not {type(value).__name__}")
    if (value := operator.index(value)) < 0:
        raise ValueError(f"{name} must not be negative, and is {value}")
    return value


def _check(objects: list[Any], bucket_cap_mb: object) -> None:
    model = objects[0]
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if any(isinstance(each, torch.nn.parallel.DistributedDataParallel) for each in model.modules()):
        raise TypeError("Elastic takes the place of DistributedDataParallel: pass the model unwrapped")
    for name, parameter in model.named_parameters():
        if torch.nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise ValueError(
                f"parameter {name} has no values yet: initialise the model before making Elastic"
            )
        if hasattr(parameter, "to_local"):
            raise TypeError(f"parameter {name} is sharded, but Elastic needs the whole model on every rank")
    for each in objects:
        if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
            raise TypeError(
                f"Elastic needs state_dict and load_state_dict, which {type(each).__name__} lacks"
            )
    if bucket_cap_mb is not None and not (
        isinstance(bucket_cap_mb, numbers.Real) and float(bucket_cap_mb) > 0
    ):
        raise ValueError(f"bucket_cap_mb must be a positive number, not {bucket_cap_mb!r}")


@contextlib.contextmanager
def _noting_sigterm(note: Callable[[], None]) -> Iterator[None]:
    """Call `note` on SIGTERM, and then the program's own handler if it has one."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous, pid = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL, os.getpid()

    def handle(number: int, frame: FrameType | None) -> None:
        note()
        if callable(previous):
            previous(number, frame)
        elif os.getpid() != pid:  # A forked child, such as a Pool's worker, must still be able to end.
            signal.signal(number, previous)
            signal.raise_signal(number)

    signal.signal(signal.SIGTERM, handle)
    try:
        yield
    finally:
        if (
            signal.getsignal(signal.SIGTERM) is handle
            and threading.current_thread() is threading.main_thread()
        ):
            signal.signal(signal.SIGTERM, previous)
