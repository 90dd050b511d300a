import importlib
import inspect
import re
import subprocess
import sys

import pytest

PUBLIC = {
    "aiocomm": """
        init_process_group ProcessGroup Scope Membership Work WorkResult ReduceOp Report Publisher Subscriber
        Error CommError CommTimeoutError PeerLostError MismatchError AbortedError RendezvousError
        Store TCPStore MemoryStore FileStore PrefixStore EtcdStore
        StoreConnectionError NoStoreError QueueEmptyError
    """,
    "aiocomm.backends": """
        PROTOCOL_VERSION Backend BackendContext Operation Primitive Channel Pipe PipeBackend
        View DType Stream stream_of Kernel kernel_for ReduceOp
    """,
    "aiocomm.testing": """
        local_groups kill freeze run_ranks start_ranks Rank Ranks check_conformance CHECKS ArrayKind
    """,
}
HEAVY = {"torch", "cupy", "jax", "ml_dtypes", "aetcd", "argparse", "tabulate", "pytest", "aiocomm._cli"}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == sorted(PUBLIC[name].split())
    for exported in module.__all__:
        value = getattr(module, exported)
        if inspect.isclass(value) or inspect.isfunction(value):
            assert value.__doc__, f"{name}.{exported} has no docstring"


@pytest.mark.parametrize("name", [*PUBLIC, "aiocomm.blocking"])
def test_importing_loads_nothing_heavy_and_starts_no_thread(name):
    program = f"import sys, threading, {name}; print(threading.active_count(), *sys.modules)"
    threads, *loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert HEAVY & set(loaded) == set()
    assert threads == "1"


def test_the_launcher_does_not_wait_for_numpy():
    program = "import sys, aiocomm._cli.launch.supervisor; print(*sys.modules)"
    assert "numpy" not in subprocess.check_output([sys.executable, "-c", program], text=True).split()


def documented(name, thing):
    """Each public function, and the docstring that must explain its arguments."""
    if inspect.isfunction(thing):
        yield name, thing, inspect.getdoc(thing)
    elif inspect.isclass(thing) and not issubclass(thing, BaseException):
        for key, member in inspect.getmembers(thing):
            member = member.fget if isinstance(member, property) else member
            is_ours = (getattr(member, "__module__", None) or "").startswith("aiocomm")
            if inspect.isroutine(member) and is_ours and not key.startswith("_"):
                yield f"{name}.{key}", member, inspect.getdoc(member)


@pytest.mark.parametrize("module", [*PUBLIC, "aiocomm.blocking"])
def test_docstrings_name_every_argument(module):
    module = importlib.import_module(module)
    missing = {}
    for name in module.__all__:
        for where, function, text in documented(name, getattr(module, name)):
            arguments = set(inspect.signature(function).parameters) - {"self"}
            if (unnamed := arguments - set(re.findall(r"\w+", text or ""))) or not text:
                missing[where] = sorted(unnamed)
    assert missing == {}
