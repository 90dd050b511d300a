"""The command that checks a GPU machine, given steps that need no GPU."""

import re

from benchmarks import check_gpus


def test_the_table_shows_what_passed_was_skipped_or_ran_out_of_time(gpus, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("os.sched_getaffinity", lambda _: ())
    (tests := tmp_path / "test_sample.py").write_text(
        "import pytest\ndef test_good(): assert True\ndef test_absent(): pytest.skip()"
    )
    steps = {"first": ([f"{tests}::test_good"], 60), "second": ([str(tests)], 60), "third": (None, 0.001)}
    assert check_gpus.main(steps, "not gpu") == 1
    rows = [
        "first +ok +1 of 1",
        "second +FAIL +1 of 2",
        "- test_absent +FAIL +skipped",
        "third +FAIL +no end",
    ]
    assert re.search(".*\n".join(rows), capsys.readouterr().out)


def test_a_missed_target_is_told_from_a_met_one(tmp_path, monkeypatch):
    (log := tmp_path / "log").write_text(
        'target ["issue", 0.6, 0.5, "x"]\nnoise\ntarget ["stall", 1, 2, "ms"]'
    )
    monkeypatch.setattr(check_gpus, "run", lambda *_: 0)
    assert [result for _, result, _ in check_gpus.measured("benchmark", 1, log)] == ["ok", "MISSED", "ok"]


def test_the_steps_fit_in_eight_minutes():
    assert sum(seconds for _, seconds in check_gpus.STEPS.values()) < 470
