import json
from pathlib import Path

import msgspec
import pytest

from aiocomm._diagnostics import history_to_save, load_report, save_report, saved
from tests.diagnostics.scenes import BLOCKED, call, rank, report_on

SAMPLE = Path(__file__).with_name("report-v1.json")
SNAPSHOTS = (rank(0, call()), rank(1, loop=BLOCKED))


def test_nothing_is_saved_or_gathered_by_default(monkeypatch):
    monkeypatch.delenv("AIOCOMM_REPORT_DIR", raising=False)
    assert save_report(report_on(SNAPSHOTS), SNAPSHOTS) is None
    assert history_to_save(4) == 0


def test_each_report_gets_a_file_of_its_own_inside_the_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("AIOCOMM_REPORT_DIR", f" {tmp_path}/new/reports\r")
    report = msgspec.structs.replace(report_on(SNAPSHOTS), group="../a b/é")
    paths = {save_report(report, SNAPSHOTS) for _ in range(2)}
    assert len(paths) == 2 and paths == set((tmp_path / "new/reports").iterdir())
    bundle = load_report(paths.pop())
    assert (bundle.version, bundle.report, bundle.snapshots) == (1, report, SNAPSHOTS)


def test_a_directory_that_cannot_be_made_is_only_logged(monkeypatch, caplog):
    monkeypatch.setenv("AIOCOMM_REPORT_DIR", str(SAMPLE / "inside a file"))
    assert save_report(report_on(SNAPSHOTS)) is None
    assert "could not save the report" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_version_1_still_opens(tmp_path, encoding):
    (path := tmp_path / "copy.json").write_text(SAMPLE.read_text(), encoding, newline="\r\n")
    bundle = load_report(path)
    assert (bundle.report.finding, bundle.report.culprits) == ("late", (1,))
    assert bundle.snapshots[1].loop.stack[0].function == "next_batch"


def edited(change):
    data = json.loads(SAMPLE.read_text())
    change(data)
    return json.dumps(data).encode()


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (lambda: b'{"format": "aiocomm-report", "version": 2}', "version 2.*upgrade"),
        (lambda: b"", "not a report.*truncated"),
        (lambda: SAMPLE.read_bytes()[:500], "not a report.*truncated"),
        (lambda: b"\xff\xfe{}", "not a report.*utf-8"),
        (lambda: b'{"traceEvents": []}', "not a report.*format"),
        (lambda: b'{"format": "aiocomm-status", "version": 1}', "its format is 'aiocomm-status'"),
        (lambda: b'{"x": ' + b"[" * 10**6, "not a report"),
        (lambda: edited(lambda data: data["report"].update(culprits="1")), r"\$.report.culprits"),
        (lambda: edited(lambda data: data["report"].update(world_size=10**12)), "world size"),
        (lambda: edited(lambda data: data["report"]["cause"].update(origin=9)), "rank 9 in a group of 3"),
        (lambda: edited(lambda data: data["snapshots"][0].update(rank=-1)), "rank -1"),
    ],
)
def test_a_bad_file_is_refused_with_the_reason(tmp_path, content, complaint):
    (path := tmp_path / "bad.json").write_bytes(content())
    with pytest.raises(ValueError, match=complaint):
        load_report(path)


def test_a_huge_file_is_refused(monkeypatch):
    monkeypatch.setattr(saved, "LARGEST_FILE", 100)
    with pytest.raises(ValueError, match="the limit"):
        load_report(SAMPLE)
