"""Arrays on a GPU: NCCL between GPUs, and CUDA IPC between ranks that share one.

`backend` turns each operation into a `job` and gives it to a `lane`: a stream, and a thread for
whatever can block. The lane's `link` (`nccl`, `ipc` or `local`) carries out the operation's
`transfers` with the help of a `mover`. The `poller` sees jobs end, and the `watchdog` sees them stuck.
"""

from aiocomm.backends.cuda.backend import CudaBackend

__all__ = ["CudaBackend"]
