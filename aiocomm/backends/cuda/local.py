"""A rank's transfers to itself, which are copies."""

from __future__ import annotations

from aiocomm.backends.cuda.job import CudaJob
from aiocomm.backends.cuda.link import CachedLaunch, CudaLink
from aiocomm.backends.cuda.transfers import Flat, share_of_bucket


class LocalLink(CudaLink):
    def run(self, job: CudaJob) -> CachedLaunch | None:
        # A send to this rank is carried out by its receive, which comes just before it.
        sender = (job.partner or job).operation
        assert job.operation is not None and sender is not None
        sources, targets = sender.sources, job.operation.targets
        if sender.reduction is not None and targets:
            moved = [pair for pair in zip(sources, targets, strict=True) if pair[0] is not pair[1]]
            sources, targets = [source for source, _ in moved], [target for _, target in moved]
        source, target = Flat(sources).whole(), Flat(targets).whole()
        nbytes, limit, stager = target.nbytes, share_of_bucket(1), self.stager
        if not nbytes:
            return None
        for offset in range(0, nbytes, limit):
            piece = target.piece(offset, limit)
            if pointer := piece.pointer():
                stager.pack(source.piece(offset, limit), pointer)
            else:
                stager.unpack(stager.readable(source.piece(offset, limit)), piece)
        if job.partner is not None:
            return None
        return lambda source, target: stager.device.copy(target, source, nbytes, stager.stream)
