"""Our errors, made also the `DistError`s, and so `RuntimeError`s, that programs written for torch catch."""

from __future__ import annotations

import torch.distributed as dist

from aiocomm import _errors as errors


class CommError(errors.CommError, dist.DistBackendError):  # type: ignore[misc]
    pass


class CommTimeoutError(errors.CommTimeoutError, CommError):
    pass


class PeerLostError(errors.PeerLostError, CommError):
    pass


class MismatchError(errors.MismatchError, CommError):
    pass


class AbortedError(errors.AbortedError, CommError):
    pass


class RendezvousError(errors.RendezvousError, dist.DistStoreError):  # type: ignore[misc]
    pass


# Each class's first base is the one that it stands for.
_TWINS = (CommTimeoutError, PeerLostError, MismatchError, AbortedError, CommError, RendezvousError)


def for_torch(error: BaseException) -> BaseException:
    """The twin of one of our errors. Any other is returned as it is."""
    for kind in _TWINS:
        if isinstance(error, kind.__bases__[0]):
            twin: BaseException = kind(*error.args)
            twin.__dict__.update(vars(error))
            return twin
    return error
