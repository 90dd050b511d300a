"""`aiocomm run` on one host, with ranks that know nothing of aiocomm."""

import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import termios
import time

import psutil
import pytest

from aiocomm._cli import jobs, main
from aiocomm._runtime import cpus
from aiocomm._store import TCPStore
from tests.cli.command import AIOCOMM, Launch, environment

FAMILY = """
    sleeper = ["sleep", "100"]
    ready(subprocess.Popen(sleeper).pid, subprocess.Popen(sleeper, start_new_session=True).pid)
"""


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_ranks_get_their_variables_and_arguments(launch):
    body = "import json; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
    arguments = ["-n", "7", "--", "--help", "a b"]
    job = launch("--nproc_per_node=3", body, *arguments, variables={"TORCHELASTIC_RUN_ID": "outer"}).finish()
    assert (job.returncode, job.err) == (0, "")
    lines = sorted(job.out.splitlines())
    assert len(lines) == 3
    for rank, line in enumerate(lines):
        given, variables = json.loads(line.removeprefix(f"[{rank}] "))
        assert given == arguments
        names = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR"]
        assert [variables[name] for name in names] == [str(rank), str(rank), "3", "3", "127.0.0.1"]
        assert int(variables["OMP_NUM_THREADS"]) == max(1, cpus.usable_cores() // 3)
        assert not {"TORCHELASTIC_RUN_ID", "AIOCOMM_JOIN"} & variables.keys()


def test_a_module_runs_with_the_users_thread_count(tmp_path):
    (tmp_path / "tool.py").write_text("import os, sys; print(os.environ['OMP_NUM_THREADS'], *sys.argv[1:])")
    command = [*AIOCOMM, "run", "-n", "2", "-m", "tool", "-m", "x"]
    with Launch(command, cwd=tmp_path, env=environment(tmp_path, OMP_NUM_THREADS="5")) as job:
        assert sorted(job.finish().out.splitlines()) == ["[0] 5 -m x", "[1] 5 -m x"]


async def test_the_job_is_recorded_and_its_store_needs_the_token(launch, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    job = launch("-n 1", "ready(); input()", stdin=subprocess.PIPE)
    variables = job.ranks(1)[0].environ()
    (record,) = jobs.running()
    port, token = int(variables["MASTER_PORT"]), variables["AIOCOMM_TOKEN"]
    assert (record.pid, record.address, record.token) == (job.pid, f"tcp://127.0.0.1:{port}", token)
    async with await TCPStore.connect("127.0.0.1", port, token=token) as store:
        assert store.authenticated
    launcher = psutil.Process(job.pid)
    assert not any(token in " ".join(each.cmdline()) for each in [launcher, *launcher.children(True)])
    assert job.finish(b"\n").returncode == 0
    assert jobs.running() == []


def test_lines_stay_whole_and_on_their_stream(launch):
    body = """
        for index in range(2000):
            print(rank, index, "x" * (index % 90))
        print(str(rank) * 5_000_000)
        os.write(2, b"bad \\xff byte\\n")
        print("unfinished", end="")
    """
    job = launch("-n 3", body).finish()
    for rank in range(3):
        expected = [f"{rank} {index} {'x' * (index % 90)}" for index in range(2000)]
        lines = [line[4:] for line in job.out.splitlines() if line.startswith(f"[{rank}] ")]
        assert lines == [*expected, str(rank) * 5_000_000, "unfinished"]
    assert sorted(job.err.splitlines()) == [f"[{rank}] bad \ufffd byte" for rank in range(3)]


def test_a_prompt_shows_and_only_rank_0_reads_the_answer(launch):
    body = "print(input('name? ') if rank == 0 else sys.stdin.read(), file=sys.stderr)"
    job = launch("-n 2", body, stdin=subprocess.PIPE)
    assert job.stdout.read(100) == b"[0] name? "
    assert sorted(job.finish(b"Ada\n").err.splitlines()) == ["[0] Ada", "[1] "]


def test_a_closed_pipe_ends_the_job(launch):
    job = launch("-n 2", "ready()\nwhile True: print('more'); time.sleep(0.001)")
    job.ranks(2)
    job.stdout.close()
    assert job.wait(30) == 128 + signal.SIGPIPE
    assert b"Traceback" not in job.stderr.read()
    assert not job.survivors()


def test_a_reader_that_never_reads_does_not_hold_up_a_signal(launch):
    job = launch("-n 1 --grace 0", "ready()\nwhile True: print('x' * 100_000)")
    job.ranks(1)
    job.stdout.read(1)
    job.terminate()
    assert job.wait(30) == 128 + signal.SIGTERM
    assert not job.survivors()


@pytest.mark.parametrize(("ending", "status"), [("sys.exit(7)", 7), ("os.kill(os.getpid(), 9)", 137)])
def test_the_first_failure_gives_the_status_and_survivors_have_their_say(launch, ending, status):
    body = f"""
        def last_words(*_):
            print("my own error")
            sys.exit(3)
        signal.signal(signal.SIGUSR1, last_words if rank else lambda *_: {ending})
        ready()
        forever()
    """
    job = launch("-n 2 --grace 60", body)
    ranks = job.ranks(2)
    ranks[0].send_signal(signal.SIGUSR1)
    assert job.stderr.readline().startswith(b"aiocomm run: rank 0 ")
    ranks[1].send_signal(signal.SIGUSR1)
    assert (job.finish().returncode, job.out) == (status, "[1] my own error\n")


def test_a_failure_ends_stopped_and_stubborn_ranks_and_all_that_they_started(launch):
    body = "\n    if rank == 2: signal.signal(signal.SIGTERM, signal.SIG_IGN)" + FAMILY + "    forever()"
    job = launch("-n 3 --grace 0 --shutdown-timeout 0.5", body)
    ranks = job.ranks(3)
    ranks[1].suspend()
    ranks[0].send_signal(signal.SIGUSR2)
    assert job.finish().returncode == 128 + signal.SIGUSR2
    assert "SIGTERM to ranks 1-2" in job.err
    assert "SIGKILL to rank" in job.err
    assert not job.survivors()


def test_a_killed_ranks_shared_memory_is_tidied_up(launch):
    body = """
        from multiprocessing.shared_memory import SharedMemory
        print(SharedMemory(create=True, size=1).name)
        os.kill(os.getpid(), 9)
    """
    _, name = launch("-n 1", body).finish().out.split()
    assert not os.path.exists(f"/dev/shm/{name}")


def test_a_program_that_cannot_start_is_one_line(launch, tmp_path):
    (tmp_path / "script.py").touch(mode=0o755)
    job = launch("-n 2 --no-python", None).finish()
    assert job.returncode == 1
    assert job.err.startswith("aiocomm run: cannot start rank 0") and job.err.count("\n") == 1


def test_closed_standard_streams(launch):
    job = launch("-n 2", "print(sys.stdin.read())", under=["sh", "-c", 'exec "$@" <&- >&-', "sh"]).finish()
    assert (job.returncode, job.err) == (0, "")


def test_success_leaves_no_process_either(launch):
    job = launch("-n 1", FAMILY + "    input()", stdin=subprocess.PIPE)
    job.ranks(1)
    assert job.finish(b"\n").returncode == 0
    assert not job.survivors()


@pytest.mark.parametrize("victim", ["front", "supervisor", "both"])
def test_a_killed_launcher_leaves_no_process(launch, victim):
    job = launch("-n 2", FAMILY + "    forever()")
    ranks = job.ranks(2)
    ranks[1].suspend()
    front, supervisor = psutil.Process(job.pid), ranks[0].parent()
    victims = {"front": [front], "supervisor": [supervisor], "both": [front, supervisor]}[victim]
    for process in victims:
        process.suspend()
    if victim == "both":  # With nobody left to look for them, only a rank's own process group ends.
        for process in job.started[2::3]:
            process.kill()
    for process in victims:
        process.kill()
    job.started.append(supervisor)
    until(lambda: not job.survivors())
    assert job.wait(30) in (-9, 137)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_reaches_each_rank_once(launch, number):
    body = f"""
        signal.pthread_sigmask(signal.SIG_BLOCK, [{number}])
        ready()
        signal.sigwait([{number}])
        print("again" if signal.sigtimedwait([{number}], 0.2) else "once")
    """
    job = launch("-n 2", body, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL))
    job.ranks(2)
    os.killpg(job.pid, number)  # as a terminal does
    assert job.finish().returncode == 128 + number
    assert sorted(job.out.splitlines()) == ["[0] once", "[1] once"]


@pytest.mark.parametrize("wrapper", ["", "--no-python"])
def test_sigterm_leaves_a_rank_its_workers_until_it_has_ended(launch, tmp_path, wrapper):
    body = """
        worker = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        ready(worker.pid)
        signal.sigwait([signal.SIGTERM])
        time.sleep(float(sys.argv[1]))
        worker.stdin.write(b"batch")
        print(worker.stdout.read(5).decode())
    """
    # The shell dies at once, and its program takes longer than an orphan is given.
    shell = tmp_path / "wrapper.sh"
    shell.write_text(f'{sys.executable} "$@"; echo next command')
    job = launch(f"{wrapper} sh {shell}" if wrapper else "", body, 1.2 if wrapper else 0.1)
    job.ranks(1)
    job.send_signal(signal.SIGTERM)
    assert (job.finish().returncode, job.out) == (143, "[0] batch\n"), job.err
    assert not job.survivors()


def test_a_terminal_answers_rank_0_and_interrupts_all(launch):
    keyboard, terminal = os.openpty()
    with open(keyboard, "wb", 0) as keys, open(terminal, "rb") as stdin:
        body = "if rank == 0: assert input() == 'go'\nready(); forever()"
        job = launch("-n 2", body, stdin=stdin, preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0))
        keys.write(b"go\n")
        job.ranks(2)
        keys.write(b"\x03")
        assert job.finish().returncode == 130
    assert job.err.count("KeyboardInterrupt") == 2


def test_a_second_ctrl_c_kills(launch):
    body = "signal.signal(signal.SIGINT, lambda *_: (time.sleep(0.2), print('no'))); ready(); forever()"
    job = launch("-n 1 --shutdown-timeout inf", body)
    job.ranks(1)
    job.send_signal(signal.SIGINT)
    job.line_with("no")
    job.send_signal(signal.SIGINT)
    assert job.finish().returncode == 130


def test_other_signals_pass_through_without_ending_the_job(launch):
    body = "signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0)); ready(); forever()"
    job = launch("-n 1", body, under=["nohup"])
    rank = job.ranks(1)[0]
    job.send_signal(signal.SIGHUP)
    job.send_signal(signal.SIGTSTP)
    until(lambda: rank.status() == psutil.Process(job.pid).status() == psutil.STATUS_STOPPED)
    job.send_signal(signal.SIGCONT)
    job.send_signal(signal.SIGUSR1)
    assert job.finish().returncode == 0


@pytest.mark.parametrize(("restarts", "status"), [(2, 0), (1, 6)])
def test_respawn_restarts_only_the_failed_rank_and_only_so_often(launch, restarts, status):
    body = """
        count = int(os.environ.get("AIOCOMM_RESTART_COUNT", 0))
        print(os.environ.get("AIOCOMM_JOIN"))
        sys.exit(5 + count if rank == 1 and count < 2 else 0)
    """
    job = launch(f"-n 2 --on-failure Respawn --max_restarts {restarts}", body).finish()
    assert job.returncode == status
    assert sorted(job.out.splitlines()) == ["[0] None", *["[1] 1"] * restarts, "[1] None"]


def test_continue_lets_survivors_finish_but_hides_no_failure(launch):
    body = "sys.exit(4) if rank else print(input())"
    job = launch("-n 2 --on-failure continue --grace 0", body, stdin=subprocess.PIPE)
    assert b"rank 1 exited with status 4" in job.stderr.readline()
    assert (job.finish(b"done\n").returncode, job.out) == (4, "[0] done\n")


def test_a_port_in_use_is_one_line(launch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        job = launch(f"--master-port {taken.getsockname()[1]}", "").finish()
    assert job.returncode == 1
    assert "in use" in job.err and job.err.count("\n") == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-n 2", "name the script"),
        ("-n 2 absent.py", "no script 'absent.py'"),
        ("-n 2 sh x", "--no-python"),
        ("--no-python absent-program", "no program"),
        ("-n 0 -m x", "from 1 to"),
        ("-n two -m x", "'two'"),
        ("--nnodes 4:1 -m x", "the smaller number first"),
        ("--nnodes 0:4 -m x", "from 1 to"),
        ("--nnodes 1:2:3 -m x", "whole number"),
        ("--nnodes 2 --node_rank 2 -m x", "the highest is 1"),
        ("--nnodes 2 --master-port 0 -m x", "need a port"),
        ("--master-port 70000 -m x", "65535"),
        ("--rdzv-endpoint host:port -m x", "not an address"),
        ("--grace nan -m x", "seconds"),
        ("--max-restarts 2 -m x", "--on-failure respawn"),
    ],
)
def test_bad_options_are_explained(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *words.split()])
    assert message in capsys.readouterr().err.splitlines()[-1]
