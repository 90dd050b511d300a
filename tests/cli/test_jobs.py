import os
import subprocess
import sys
import tempfile

import pytest

from aiocomm._cli import jobs

JOB = jobs.JobRecord(1, "tcp://127.0.0.1:1", "secret", 2, "train.py", 10.0)


@pytest.fixture(autouse=True)
def records(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return tmp_path / f"aiocomm-{os.geteuid()}"


def test_jobs_are_listed_while_they_run_and_to_their_owner_alone(records):
    older = jobs.JobRecord(2, "tcp://[::1]:2", None, 4, "other.py", 5.0)
    with jobs.registered(JOB), jobs.registered(older):
        assert jobs.running() == [older, JOB]
        assert not any(path.stat().st_mode & 0o077 for path in (records, *records.iterdir()))
    assert jobs.running() == []
    assert not list(records.iterdir())


def test_a_killed_launcher_leaves_no_job(records):
    program = (
        "import os; from aiocomm._cli.jobs import *\n"
        "with registered(JobRecord(1, '', '', 1, '', 0)): os.kill(os.getpid(), 9)"
    )
    subprocess.run([sys.executable, "-c", program])
    assert len(list(records.iterdir())) == 1
    assert jobs.running() == []
    assert not list(records.iterdir())


def test_a_directory_that_others_can_read_is_refused(records):
    records.mkdir()
    records.chmod(0o755)
    with pytest.raises(PermissionError, match="TMPDIR"), jobs.registered(JOB):
        pass
    assert not list(records.iterdir())


def test_printing_a_job_hides_its_token():
    assert "secret" not in f"{JOB} {JOB!r}"
