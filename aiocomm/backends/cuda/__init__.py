"""Arrays on a GPU: NCCL for collectives and between hosts, and CUDA IPC for the rest.

`backend` turns each operation into a `job` and gives it to a `lane`: a stream, and a thread for
whatever can block. `placement` chooses the lane's `link` (`nccl`, `messages`, `ipc` or `local`), which
carries out the operation's `transfers` with the help of a `stager`. The `poller` sees jobs end, and the
`watchdog` sees them stuck.
"""

from aiocomm.backends.cuda.backend import CudaBackend
from aiocomm.backends.cuda.placement import CudaOptions

__all__ = ["CudaBackend", "CudaOptions"]
