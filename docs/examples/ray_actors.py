"""A group among Ray's async actors: they fit a line together, and go on when one of them is killed.

python ray_actors.py
"""

import asyncio
import os

# Ray reads these as it is imported. Despite its name, the first keeps Ray on loopback on Linux too.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

import numpy as np
import ray

import aiocomm

LINE = np.array([3.0, -2.0])


@ray.remote(num_cpus=1)
class Learner:
    """All of an async actor's methods run on one event loop, so they can share a group."""

    def __init__(self, seed):
        self.x = np.stack([np.random.default_rng(seed).normal(size=64), np.ones(64)], axis=1)
        self.y = self.x @ LINE
        self.weights = np.zeros(2)

    async def host(self):
        """Open a place to meet. On a cluster, serve on `ray.util.get_node_ip_address()` with a token."""
        self.store = await aiocomm.TCPStore.serve()
        return self.store.url

    async def join(self, address, rank, world_size):
        self.pg = await aiocomm.init_process_group(address, rank=rank, world_size=world_size, timeout=60)

    async def train(self, steps):
        for _ in range(steps):
            gradient = self.x.T @ (self.x @ self.weights - self.y) / len(self.y)
            self.weights -= 0.1 * await self.pg.allreduce(gradient, "avg")
        return self.weights

    async def recover(self):
        membership = await self.pg.recover()
        self.weights = await self.pg.broadcast_object(self.weights, root=membership.most_advanced)
        return self.pg.world_size

    async def leave(self):
        await self.pg.close()


async def main():
    learners = [Learner.remote(seed) for seed in range(3)]
    address = await learners[0].host.remote()
    await asyncio.gather(*(each.join.remote(address, rank, 3) for rank, each in enumerate(learners)))
    print("after 10 steps:", *await asyncio.gather(*(each.train.remote(10) for each in learners)))

    # The others wait for it in their next step, and are told at once that it has died.
    training = [each.train.remote(10) for each in learners[1:]]
    ray.kill(learners.pop(0))
    for result in training:
        try:
            await result
        except aiocomm.PeerLostError as error:
            print("lost ranks:", error.cause.ranks)  # Ray's wrapper keeps the original as `cause`

    print("ranks left:", *await asyncio.gather(*(each.recover.remote() for each in learners)))
    print("after 110 steps:", *await asyncio.gather(*(each.train.remote(100) for each in learners)))
    await asyncio.gather(*(each.leave.remote() for each in learners))


if __name__ == "__main__":
    with ray.init("local", num_cpus=3, include_dashboard=False, object_store_memory=100 << 20):
        asyncio.run(main())
