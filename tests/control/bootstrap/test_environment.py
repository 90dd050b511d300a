import os

import pytest

import aiocomm
from aiocomm._control.bootstrap.environment import detect, position
from aiocomm._errors import RendezvousError
from aiocomm._runtime.variables import flag

BY_HAND = {"RANK": "1", "WORLD_SIZE": "4", "MASTER_ADDR": "node0", "MASTER_PORT": "1234"}
TORCHRUN = {**BY_HAND, "TORCHELASTIC_RUN_ID": "none"}
OPEN_MPI = {
    "OMPI_COMM_WORLD_RANK": "2",
    "OMPI_COMM_WORLD_SIZE": "3",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "3",
    "PMIX_NAMESPACE": "prterun-node-77@1",
}
SLURM = {
    "SLURM_PROCID": "5",
    "SLURM_NTASKS": "16",
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_STEP_NODELIST": "node[001,007-015],other",
    "SLURM_JOB_ID": "4242",
    "SLURM_STEP_ID": "0",
}
PRTERUN = {"PMIX_RANK": "1", "PMIX_NAMESPACE": "prterun-node-77@1"}
KUBEFLOW = {"PET_NNODES": "2", "PET_NPROC_PER_NODE": "1", "PET_NODE_RANK": "1", "PET_MASTER_ADDR": "pod0"}
HYDRA = {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "1"}


@pytest.fixture
def given(monkeypatch):
    return lambda variables, **more: monkeypatch.setattr(os, "environ", {**variables, **more})


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (BY_HAND, ("manual", 1, 4, "node0", False)),
        ({**BY_HAND, "AIOCOMM_RUN_ID": "x"}, ("aiocomm", 1, 4, "node0", True)),
        ({**TORCHRUN, "TORCHELASTIC_USE_AGENT_STORE": "True"}, ("torchrun", 1, 4, "node0", True)),
        ({**TORCHRUN, "TORCHELASTIC_USE_AGENT_STORE": "False"}, ("torchrun", 1, 4, "node0", False)),
        ({**BY_HAND, "RANK": " 1\r\n", "MASTER_ADDR": " [::1] "}, ("manual", 1, 4, "::1", False)),
        ({**BY_HAND, "RANK": ""}, ("manual", None, 4, "node0", False)),
        ({"MASTER_ADDR": "node0", "MASTER_PORT": "1"}, ("manual", None, None, "node0", False)),
        (OPEN_MPI, ("openmpi", 2, 3, "127.0.0.1", False)),
        ({**OPEN_MPI, "MASTER_ADDR": "node0"}, ("openmpi", 2, 3, "node0", False)),
        ({**HYDRA, "MASTER_ADDR": "node0", "MASTER_PORT": "1"}, ("hydra", 1, 2, "node0", False)),
        (SLURM, ("slurm", 5, 8, "node001", False)),
        ({**SLURM, "SLURM_STEP_NUM_TASKS": ""}, ("slurm", 5, 16, "node001", False)),
        ({**SLURM, "PMI_RANK": "5", "PMI_SIZE": "8"}, ("slurm", 5, 8, "node001", False)),
        ({**SLURM, **TORCHRUN}, ("torchrun", 1, 4, "node0", False)),
        ({**SLURM, **OPEN_MPI}, ("openmpi", 2, 3, "127.0.0.1", False)),
        ({**TORCHRUN, "AIOCOMM_RUN_ID": "outer"}, ("torchrun", 1, 4, "node0", False)),
        (
            {**SLURM, "PMIX_RANK": "5", "PMIX_NAMESPACE": "slurm.pmix.4242.0"},
            ("slurm", 5, 8, "node001", False),
        ),
        ({**SLURM, "PALS_RANKID": "5"}, ("slurm", 5, 8, "node001", False)),
        ({**SLURM, **PRTERUN, "WORLD_SIZE": "3", "MASTER_ADDR": "node0"}, ("pmix", 1, 3, "node0", False)),
        (
            {**BY_HAND, "RANK": "", "FLUX_TASK_RANK": "2", "FLUX_JOB_SIZE": "3"},
            ("other", 2, 3, "node0", False),
        ),
        (KUBEFLOW, ("kubeflow", 1, 2, "pod0", False)),
        ({**KUBEFLOW, **TORCHRUN}, ("torchrun", 1, 4, "node0", False)),
    ],
)
async def test_the_innermost_launcher_is_read(given, variables, expected):
    given(variables)
    found = await detect()
    assert (found.launcher, found.rank, found.world_size, found.host, found.launcher_serves) == expected


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"RANK": "0", "WORLD_SIZE": "1"},
        {"MASTER_ADDR": "node0"},
        {"PET_NNODES": "1", "PET_NPROC_PER_NODE": "auto"},
        {"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_JOB_NODELIST": "node[1-2]"},  # a batch script
    ],
)
async def test_a_process_alone_has_nobody_to_meet(given, variables):
    given(variables)
    assert await detect() is None


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (PRTERUN, "PMIX_RANK is set.*WORLD_SIZE"),
        ({**PRTERUN, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}, "PMIX_RANK is set"),
        ({**PRTERUN, "WORLD_SIZE": "2"}, "set MASTER_ADDR .*prterun -x"),
        ({"PMI_ID": "0"}, "PMI_ID is set"),
        ({"PALS_RANKID": "0"}, "PALS_RANKID is set"),
        ({"ALPS_APP_PE": "0"}, "ALPS_APP_PE is set"),
        ({"SLURM_PROCID": "1", "SLURM_NTASKS": "2"}, "one of 2 ranks"),
        ({"MV2_COMM_WORLD_RANK": "0", "MV2_COMM_WORLD_SIZE": "2"}, "one of 2 ranks"),
        ({"HOROVOD_RANK": "0", "HOROVOD_SIZE": "2"}, "one of 2 ranks"),
        ({"JSM_NAMESPACE_RANK": "0", "JSM_NAMESPACE_SIZE": "2"}, "one of 2 ranks"),
        ({"AWS_BATCH_JOB_NODE_INDEX": "0", "AWS_BATCH_JOB_NUM_NODES": "2"}, "one of 2 ranks"),
        ({**KUBEFLOW, "PET_NPROC_PER_NODE": "8"}, "aiocomm run"),
        ({**KUBEFLOW, "PET_NPROC_PER_NODE": "Auto"}, "aiocomm run"),
        ({**KUBEFLOW, "PET_NNODES": "1:4"}, "aiocomm run"),
        ({"PET_NPROC_PER_NODE": "2"}, "aiocomm run"),
    ],
)
async def test_one_of_several_is_a_group_of_one_only_if_it_asks_to_be(given, variables, message):
    given(variables)
    with pytest.raises(RendezvousError, match=message):
        await aiocomm.init_process_group()
    async with aiocomm.init_process_group(world_size=1) as pg:
        assert await pg.allgather_object("alone") == ["alone"]


def test_the_position_needs_no_address(given):
    given({"RANK": "2", "WORLD_SIZE": "3"})
    assert (position().rank, position().world_size) == (2, 3)


@pytest.mark.parametrize(
    ("hosts", "first"),
    [
        ("a,b", "a"),
        ("gpu-[09-12]", "gpu-09"),
        ("rack[2-3]n[07,09].example,z", "rack2n07.example"),
        ("login,node[1-4]", "login"),
        (" a, b\n", "a"),
        ("alone", "127.0.0.1"),
        ("node[7]", "127.0.0.1"),
    ],
)
async def test_slurm_host_lists(given, hosts, first):
    given(SLURM, SLURM_STEP_NODELIST=hosts)
    assert (await detect()).host == first


async def test_a_derived_port_is_the_steps_own(given):
    async def port(**changes):
        given(SLURM, **changes)
        return (await detect()).port

    assert await port() == await port(SLURM_PROCID="0")
    assert len({await port(), await port(SLURM_STEP_ID="1"), await port(SLURM_JOB_ID="4243")}) == 3
    assert await port(MASTER_PORT="1234") == 1234


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({**BY_HAND, "RANK": "one"}, "RANK is 'one'"),
        ({**BY_HAND, "RANK": "-1"}, "RANK is '-1'"),
        ({**BY_HAND, "RANK": "\x1b[2J"}, r"RANK is '\\x1b"),
        ({**BY_HAND, "RANK": "4"}, "RANK is 4 but WORLD_SIZE is 4"),
        ({**BY_HAND, "WORLD_SIZE": "0"}, "WORLD_SIZE is '0'"),
        ({**BY_HAND, "WORLD_SIZE": "9" * 5000}, "WORLD_SIZE is '999"),
        ({**BY_HAND, "WORLD_SIZE": " "}, "RANK is set but WORLD_SIZE is not"),
        ({**BY_HAND, "MASTER_PORT": "65536"}, "MASTER_PORT is '65536'"),
        ({**BY_HAND, "MASTER_PORT": ""}, "set MASTER_PORT"),
        ({**BY_HAND, "MASTER_ADDR": "node0:1234"}, "MASTER_ADDR is 'node0:1234'"),
        ({**BY_HAND, "MASTER_ADDR": "tcp://node0"}, "MASTER_ADDR is 'tcp://node0'"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, "set MASTER_ADDR and MASTER_PORT"),
        ({**TORCHRUN, "TORCHELASTIC_USE_AGENT_STORE": "maybe"}, "TORCHELASTIC_USE_AGENT_STORE is 'maybe'"),
        ({**OPEN_MPI, "OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, "set MASTER_ADDR .*mpirun -x"),
        ({**SLURM, "SLURM_STEP_NODELIST": "node[1-"}, "SLURM_STEP_NODELIST"),
    ],
)
async def test_a_malformed_variable_is_named(given, variables, message):
    given(variables)
    with pytest.raises(RendezvousError, match=message):
        await detect()


@pytest.mark.parametrize(("value", "expected"), [("1", True), (" TRUE\n", True), ("No", False), ("", False)])
def test_flags_as_people_type_them(given, value, expected):
    given({"AIOCOMM_JOIN": value})
    assert flag("AIOCOMM_JOIN") is expected
