"""Weight sync of distilgpt2 in bfloat16 over shaped links, beside Gloo's broadcast. It needs root.

    python benchmarks/weight_sync.py --servers 1 8 --mbit 1000 [--faults]

The updates are real steps of AdamW on float32 masters, over this project's documentation. Each server has a
host of its own, receives in place, and is checked bit for bit after every push. A push lasts from the call
of `publish` until the last healthy server has the weights.
"""

import argparse
import asyncio
import contextlib
import ctypes
import hashlib
import logging
import multiprocessing
import os
import secrets
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

import harness
import numpy as np
import shaped
import torch
import torch.distributed as dist
import uvloop
from tabulate import tabulate

import aiocomm
from tests.namespaces import INTERFACE

MODEL = "distilbert/distilgpt2"
WARM_UP_STEPS, STEPS, LEARNING_RATE = 20, 6, 6e-6
TICK = 0.001
_CLONE_NEWNET = 0x40000000


def fine_tune(folder):
    """Saves the weights after each of the last steps."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
    text = "".join(page.read_text() for page in sorted((harness.ROOT / "docs").glob("*.md")))
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
    for step in range(-WARM_UP_STEPS, STEPS + 1):
        batch = torch.stack([tokens[start : start + 64] for start in torch.randint(len(tokens) - 64, (2,))])
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        if step >= 0:
            weights = {name: x.detach().bfloat16() for name, x in model.named_parameters()}
            torch.save(weights, folder / f"{step}.pt")


def load(folder, step):
    return torch.load(folder / f"{step}.pt", mmap=True)


def memory(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


class Role:
    """What runs in each process. The driver calls its coroutines."""

    def __init__(self, folder):
        self.folder, self.stack = folder, contextlib.AsyncExitStack()
        self.weights = {name: torch.zeros_like(x) for name, x in load(folder, 0).items()}
        self.baseline = self.peak = 0

    @contextlib.contextmanager
    def measuring_memory(self):
        self.baseline = self.baseline or memory("RssAnon")
        files = memory("VmRSS") - memory("RssAnon")
        Path("/proc/self/clear_refs").write_text("5")
        yield
        files = max(files, memory("VmRSS") - memory("RssAnon"))
        self.peak = max(self.peak, memory("VmHWM") - files - self.baseline)

    async def extra_memory(self):
        return self.peak

    async def digest(self):
        digest = hashlib.sha256()
        for x in self.weights.values():
            digest.update(x.view(torch.uint8).numpy())
        return digest.digest()

    async def join_gloo(self, ip, rank, size):
        dist.init_process_group("gloo", f"tcp://{ip}:29601", rank=rank, world_size=size)

    async def broadcast(self):
        dist.barrier()
        began = time.monotonic()
        for work in [dist.broadcast(x, 0, async_op=True) for x in self.weights.values()]:
            work.wait()
        return began, time.monotonic()


class Trainer(Role):
    async def open(self, address, servers):
        self.publisher = await self.stack.enter_async_context(aiocomm.Publisher(address))
        await self.publisher.wait_for_subscribers(servers)

    async def take_step(self, step):
        """Gives the share of the elements that changed."""
        changed = 0
        for name, new in load(self.folder, step).items():
            changed += np.count_nonzero(
                self.weights[name].view(torch.int16).numpy() != new.view(torch.int16).numpy()
            )
            self.weights[name].copy_(new)
        return changed / sum(x.numel() for x in self.weights.values())

    async def change_everything(self):
        for x in self.weights.values():
            x.view(torch.int16).add_(1)

    async def publish(self, wait):
        with self.measuring_memory():
            began = time.monotonic()
            await self.publisher.publish(self.weights, wait=wait)
        return began


class Server(Role):
    async def open(self, address):
        self.subscriber = await self.stack.enter_async_context(aiocomm.Subscriber(address))

    async def receive(self):
        """Gives the time when it was done, and by how much the loop was late for each tick meanwhile."""
        delays = []

        async def tick():
            while True:
                due = time.monotonic() + TICK
                await asyncio.sleep(TICK)
                delays.append(time.monotonic() - due)

        with self.measuring_memory():
            await self.subscriber.ready()
            ticking = asyncio.create_task(tick())
            await self.subscriber.receive(into=self.weights)
            finished = time.monotonic()
        ticking.cancel()
        return finished, delays


class Remote:
    """A role in a forked process on a host. Forking spares each one the import of torch."""

    def __init__(self, stack, host, role, folder):
        self.host, (self._pipe, theirs) = host, multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(
            target=self._serve, args=(theirs, role, folder)
        )
        self.process.start()
        theirs.close()
        stack.callback(self.process.join)
        stack.callback(self.process.kill)

    def start(self, method, *args):
        self._pipe.send((method, args))
        return self

    def result(self):
        if not self._pipe.poll(120):
            raise TimeoutError("a process of the benchmark has not answered")
        return self._pipe.recv()

    def call(self, method, *args):
        return self.start(method, *args).result()

    def _serve(self, pipe, role, folder):
        async def main():
            while True:
                method, args = await asyncio.to_thread(pipe.recv)
                pipe.send(await getattr(own, method)(*args))

        with open(self.host.path) as namespace:
            if ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET):
                raise OSError("cannot enter the host's network namespace")
        logging.getLogger("aiocomm").setLevel(logging.ERROR)
        own = role(folder)
        uvloop.run(main())


def on_all(remotes, method, *args):
    return [remote.result() for remote in [remote.start(method, *args) for remote in remotes]]


def throttle(network, host, mbit):
    for place, device in (host, INTERFACE), (network.switch, f"port{network.index(host)}"):
        shape = f"tc qdisc change dev {device} root tbf rate {mbit}mbit burst 256k latency 100ms"
        subprocess.run(place.command(["sh", "-c", f'PATH="$PATH:/usr/sbin:/sbin"; {shape}']), check=True)


def measure(folder, count, args):
    figures, delays = {}, []
    nbytes = sum(x.nbytes for x in load(folder, 0).values())
    wire = nbytes * 8 / (args.mbit * 1e6)
    with shaped.hosts(count + 1, args.mbit, args.round_trip) as network, contextlib.ExitStack() as stack:
        trainer = Remote(stack, network[0], Trainer, folder)
        servers = [Remote(stack, host, Server, folder) for host in network[1:]]
        address = f"tcp://{network[0].ip}:29600"

        def check(remotes):
            if len(set(on_all([trainer, *remotes], "digest"))) > 1:
                raise SystemExit("a server's weights are not the trainer's")

        def push(fault=None):
            """Gives the seconds, the bytes that the trainer sent, and the server that `fault` befell."""
            for server in servers:
                server.start("receive")
            time.sleep(0.05)
            before, victim = {host: shaped.bytes_sent(host) for host in network}, None
            trainer.start("publish", len(servers) - bool(fault))
            if fault:
                time.sleep(0.3 * wire)
                relays = [
                    each for each in servers if shaped.bytes_sent(each.host) - before[each.host] > nbytes / 10
                ]
                fault(victim := relays[len(relays) // 2])
            healthy = [server for server in servers if server is not victim]
            began, results = trainer.result(), [server.result() for server in healthy]
            sent = shaped.bytes_sent(network[0]) - before[network[0]]
            if not fault:
                delays.extend(delay for _, late in results for delay in late)
            check(healthy)
            return max(finished for finished, _ in results) - began, sent, victim

        on_all(servers, "open", address)
        trainer.call("open", address, count)
        trainer.call("take_step", 0)
        figures["The model (MB), and its time on a link (s)"] = f"{nbytes / 1e6:.0f}, {wire:.2f}"
        figures["The whole model (s)"] = f"{push()[0]:.2f}"
        steps = [(trainer.call("take_step", step), *push()[:2]) for step in range(1, STEPS + 1)]
        share, seconds, sent = map(median, zip(*steps, strict=True))
        figures["A step: elements changed"] = f"{share:.2%}"
        figures["A step: MB sent, and times fewer"] = f"{sent / 1e6:.2f}, {nbytes / sent:.0f}"
        figures["A step (s)"] = f"{seconds:.3f}"
        trainer.call("change_everything")
        figures["Every element changed (s)"] = f"{push()[0]:.2f}"
        late = np.percentile(delays, [50, 99]) * 1000
        figures["A server's loop is late by (ms): median, 99th percentile"] = f"{late[0]:.2f}, {late[1]:.2f}"
        figures["A server's memory (copies)"] = f"{1 + max(on_all(servers, 'extra_memory')) / nbytes:.2f}"

        if args.faults and count > 3:
            for name, fault in [
                ("slowed to a tenth", lambda victim: throttle(network, victim.host, args.mbit / 10)),
                ("stopped", lambda victim: os.kill(victim.process.pid, signal.SIGSTOP)),
                ("killed", lambda victim: victim.process.kill()),
            ]:
                trainer.call("change_everything")
                others, _, victim = push(fault)
                figures[f"The others, with one {name} in mid-relay (s)"] = f"{others:.2f}"
                if name != "killed":
                    throttle(network, victim.host, args.mbit)
                    os.kill(victim.process.pid, signal.SIGCONT)
                    victim.result()
                    check([victim])
            newcomer = servers[servers.index(victim)] = Remote(stack, victim.host, Server, folder)
            newcomer.call("extra_memory")
            began = time.monotonic()
            newcomer.call("open", address)
            figures["A newcomer (s)"] = f"{newcomer.call('receive')[0] - began:.2f}"
            check([newcomer])
        figures["The publisher's memory (snapshots)"] = f"{trainer.call('extra_memory') / nbytes:.2f}"

        if not args.no_gloo:
            ranks = [trainer, *servers]
            for rank, remote in enumerate(ranks):
                remote.start("join_gloo", network[0].ip, rank, len(ranks))
            for remote in ranks:
                remote.result()
            runs = [on_all(ranks, "broadcast") for _ in range(1 + (count * wire < 5))]
            gloo = min(max(end for _, end in times) - times[0][0] for times in runs)
            figures["Gloo's broadcast (s), and times a step"] = f"{gloo:.2f}, {gloo / seconds:.0f}"
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--servers", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--mbit", type=float, default=1000)
    parser.add_argument("--round-trip", type=float, default=0.0, help="in seconds")
    parser.add_argument("--faults", action="store_true", help="also slow, stop and kill a server")
    parser.add_argument("--no-gloo", action="store_true")
    parser.add_argument("--steps", type=Path, help="a folder in which to keep the fine-tuned weights")
    args = parser.parse_args()
    os.environ.update(AIOCOMM_TOKEN=secrets.token_hex(16), GLOO_SOCKET_IFNAME=INTERFACE)
    with tempfile.TemporaryDirectory() as temporary:
        folder = args.steps or Path(temporary)
        if not (folder / f"{STEPS}.pt").exists():
            folder.mkdir(parents=True, exist_ok=True)
            # In another process, since one that has used torch's threads cannot fork.
            tuning = multiprocessing.get_context("spawn").Process(target=fine_tune, args=[folder])
            tuning.start()
            tuning.join()
        torch.set_num_threads(1)
        columns = [measure(folder, count, args) for count in args.servers]
    print(f"{harness.hardware()}; links of {args.mbit:g} Mbit/s")
    rows = [[name, *(column.get(name) for column in columns)] for name in max(columns, key=len)]
    print(tabulate(rows, ["Servers", *map(str, args.servers)], "github", disable_numparse=True))


if __name__ == "__main__":
    main()
