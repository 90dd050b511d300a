"""`aiocomm status` and `aiocomm trace`, on saved reports and on running jobs."""

import asyncio
import itertools
import json
import os
import re
import shutil
import signal
import sys
import tempfile
from subprocess import PIPE

import pytest

from aiocomm._cli import jobs, main
from aiocomm._cli.trace import timeline
from aiocomm._diagnostics import ReportBundle, save_report
from tests.diagnostics.scenes import BLOCKED, call, rank, report_on
from tests.diagnostics.test_saved import SAMPLE
from tests.faults.job import TOKEN, job


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs a command where no job but the test's own can be found."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.delenv("AIOCOMM_TOKEN", raising=False)
    monkeypatch.chdir(tmp_path)

    async def run(*words):
        return await asyncio.to_thread(main, list(map(str, words))), *capsys.readouterr()

    return run


def slices(trace):
    return [event for event in trace["traceEvents"] if event["ph"] == "X"]


async def test_status_of_a_saved_report(command):
    status, text, _ = await command("status", SAMPLE)
    assert status == 0
    assert re.search(r"waited \d\.\d s for rank 1\.", text)
    assert re.search(r"\*1 .* blocked for .* in next_batch", text)
    data = json.loads((await command("status", SAMPLE, "--json", "--watch"))[1])
    assert (data["version"], data["groups"][0]["report"]["culprits"]) == (1, [1])


async def test_a_large_group_is_folded_unless_all_are_asked_for(command, monkeypatch, tmp_path):
    monkeypatch.setenv("AIOCOMM_REPORT_DIR", str(tmp_path))
    snapshots = [rank(0, call()), rank(1, loop=BLOCKED), *(rank(n, call()) for n in range(2, 100))]
    save_report(report_on(snapshots), snapshots)
    assert "ranks 0, 2-99   waiting" in (await command("status", tmp_path))[1]
    assert (await command("status", tmp_path, "--all"))[1].count("waiting in #41") == 99


async def test_text_from_a_file_cannot_drive_the_terminal(command, tmp_path):
    poisoned = re.sub(r'"(default|next_batch|node1)"', r'"\\u001b[2J"', SAMPLE.read_text())
    (tmp_path / "report.json").write_text(poisoned)
    _, text, _ = await command("status", "report.json")
    assert r"\x1b[2J" in text and "\x1b" not in text


@pytest.mark.parametrize("name", ["status", "trace"])
@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ([], "no `aiocomm run` job"),
        (["missing.json"], "No such file"),
        (["."], "no saved report"),
        ([__file__], "not a report"),
        (["tcp://127.0.0.1"], "not an address"),
    ],
)
async def test_mistakes_get_one_line(command, name, words, complaint):
    status, text, error = await command(name, *words)
    assert (status, text, error.count("\n")) == (1, "", 1)
    assert complaint in error


async def test_several_jobs_are_listed_without_their_tokens(command):
    one, two = (jobs.JobRecord(n, f"tcp://127.0.0.1:{n}", "secret", 2, "train.py", n) for n in (1, 2))
    with jobs.registered(one), jobs.registered(two):
        status, _, error = await command("status")
    assert status == 1 and one.address in error and two.address in error and "secret" not in error


async def test_trace_of_a_saved_report(command, tmp_path):
    assert (await command("trace", SAMPLE))[0] == 0
    trace = json.loads((tmp_path / "aiocomm-trace.json").read_text())
    assert trace["otherData"]["version"] == 1
    assert {event["pid"] for event in slices(trace)} == {1, 2, 3}
    assert [event["pid"] for event in slices(trace) if event["name"] == "event loop blocked"] == [2]
    assert min(event["ts"] for event in slices(trace)) < 1


async def test_trace_keeps_the_report_that_it_reads(command, tmp_path):
    copy = shutil.copy(SAMPLE, tmp_path)
    assert (await command("trace", copy, "-o", SAMPLE.name))[0] == 1
    assert (tmp_path / SAMPLE.name).read_bytes() == SAMPLE.read_bytes()


def test_operations_in_flight_together_get_lanes_of_their_own():
    snapshots = (rank(0, *(call(seq=41 + n, age=4 - n / 10) for n in range(5)), recent=()),)
    events = slices(timeline([ReportBundle(report=report_on(snapshots), snapshots=snapshots)]))
    assert len({event["tid"] for event in events}) == 5
    assert [round(event["ts"]) for event in events] == [0, 100_000, 200_000, 300_000, 400_000]


async def test_a_running_job(command):
    async with job(3, "trains") as ranks:
        await ranks[1].hear("blocking")
        await ranks.without(1).hear("issued")
        status, _, error = await command("status", ranks.address)
        assert status == 1 and "token" in error

        with jobs.registered(jobs.JobRecord(os.getpid(), ranks.address, TOKEN, 3, "ranks.py", 0.0)):
            while "in next_batch" not in (text := (await command("status"))[1]) or "blocked" not in text:
                assert "for rank 1" in text
            assert re.search(r"allreduce #20 .* has waited .* for rank 1\.", text)
            assert all(str(rank.process.pid) in text for rank in ranks) and TOKEN not in text

            typed = f" {ranks.address.upper()} "
            trace = json.loads((await command("trace", typed, "-o", "-"))[1])
        for pid, events in itertools.groupby(slices(trace), lambda event: event["pid"]):
            numbers = [event["args"]["seq"] for event in events if event["cat"] != "loop"]
            assert numbers == list(range(20 if pid == 2 else 21))

        watcher = await asyncio.create_subprocess_exec(
            *[
                sys.executable,
                "-m",
                "aiocomm",
                "status",
                ranks.address,
                "--watch",
                "--json",
                "--interval",
                "0.05",
            ],
            env={**os.environ, "AIOCOMM_TOKEN": TOKEN},
            stdout=PIPE,
        )
        for _ in range(2):
            assert json.loads(await watcher.stdout.readline())["groups"][0]["report"]["culprits"] == [1]
        ranks[1].proceed()
        assert [await rank.exits() for rank in ranks] == [(0, "")] * 3
        await watcher.communicate()
        assert watcher.returncode == 0


async def test_a_straggler_is_named_with_each_ranks_pace(command, monkeypatch):
    async with job(2, "straggles") as ranks:
        await ranks.hear("started")
        monkeypatch.setenv("AIOCOMM_TOKEN", TOKEN)
        while "rank 1 is a straggler" not in (text := (await command("status", ranks.address))[1]):
            await asyncio.sleep(0.1)
    first, second = re.findall(r"[ *][01] +\S+ +\d+ +(\d+)% +([\d.]+) ", text)
    assert int(first[0]) > int(second[0]) and all(0 < float(rate) < 25 for _, rate in (first, second))
    assert re.search(r"\*1 ", text)


async def test_a_failure_saves_one_report_that_both_commands_read(command, tmp_path):
    directory = tmp_path / "reports"
    async with job(3, "trains", env={"AIOCOMM_REPORT_DIR": str(directory)}) as ranks:
        await ranks[1].hear("blocking")
        await ranks.without(1).hear("issued")
        ranks[1].signal(signal.SIGKILL)
        await ranks.without(1).hear("error")
    assert "rank 1 died" in (await command("status", directory))[1]
    _, text, error = await command("trace", directory, "-o", "-")
    assert len(slices(json.loads(text))) == 2 * 21
    assert "no records of rank 1" in error
