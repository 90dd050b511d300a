"""Cells run in a real Jupyter kernel."""

import re
import socket
import sys
import textwrap

import pytest

pytestmark = pytest.mark.xdist_group("notebook")


@pytest.fixture(scope="module")
def cell(tmp_path_factory):
    """Runs a cell, and gives what it printed, followed by its error if it had one."""
    pytest.importorskip("ipykernel")
    from jupyter_client import KernelManager

    folder = tmp_path_factory.mktemp("kernel")
    manager = KernelManager(transport="ipc", ip=str(folder / "socket"), connection_file=str(folder / "json"))
    manager.kernel_spec.argv[0] = sys.executable

    def run(source):
        printed = []
        reply = client.execute_interactive(
            textwrap.dedent(source),
            timeout=100,
            output_hook=lambda message: printed.append(message["content"].get("text", "")),
        )["content"]
        return "".join(printed) + (f"{reply['ename']}: {reply['evalue']}" if "ename" in reply else "")

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", str(folder))
        manager.start_kernel()
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(100)
        assert not run("import asyncio, dataclasses, numpy as np, aiocomm, aiocomm.blocking, aiocomm.testing")
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_run_ranks_takes_a_function_from_a_cell(cell):
    assert not cell("""
        SCALE = 10

        @dataclasses.dataclass
        class Total:
            value: int

            def scaled(self):
                return self.value * SCALE
    """)
    assert not cell("""
        def share(rank):
            return np.array(rank + 1)

        async def add(pg, start):
            return Total(start.scaled() + int(await pg.allreduce(share(pg.rank))))
    """)
    assert (
        cell("print((totals := await aiocomm.testing.run_ranks(add, 2, Total(4))) == [Total(43)] * 2)")
        == "True\n"
    )
    # The results are of the notebook's own class, which still sees the notebook's variables.
    assert cell("SCALE = 2; print(totals[0].scaled())") == "86\n"


def test_a_cells_own_exception_comes_back(cell):
    said = cell("""
        class Spoilt(Exception):
            pass

        async def fail(pg):
            raise Spoilt(f"on {pg.rank}")

        await aiocomm.testing.run_ranks(fail, 1)
    """)
    assert said == "Spoilt: on 0"


def test_a_global_that_cannot_be_sent_is_explained(cell):
    said = cell("""
        import threading
        lock = threading.Lock()

        async def uses_it(pg):
            return lock.locked()

        await aiocomm.testing.run_ranks(uses_it, 1)
    """)
    assert re.match("TypeError: cannot send the function.*global variables", said)


@pytest.mark.parametrize(
    ("joining", "closing"),
    [
        ("await aiocomm.init_process_group({address!r}, rank=0, world_size=1)", "await pg.close()"),
        ("aiocomm.blocking.init_process_group({address!r}, world_size=1)", "pg.close()"),
    ],
    ids=["awaited, with a rank", "blocking, with none"],
)
def test_running_the_joining_cell_again_says_that_the_group_is_still_open(cell, joining, closing):
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        source = "pg = " + joining.format(address=f"tcp://127.0.0.1:{reserved.getsockname()[1]}")
        assert not cell(source)
        assert re.match(
            r"RendezvousError: this process still has group 'default' open.*close\(\)", cell(source)
        )
        assert cell("print(pg.error)") == "None\n"
        assert not cell(closing) + cell(source) + cell(closing)
