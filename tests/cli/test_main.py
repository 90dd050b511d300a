import pytest

from aiocomm._cli import main


@pytest.mark.parametrize("command", ["run", "status", "trace", "bench", "doctor"])
def test_every_command_has_help(command, capsys):
    for words in ([], [command, "--help"]):
        with pytest.raises(SystemExit, match="0"):
            main(words)
    overview, own = capsys.readouterr().out.split(f"usage: aiocomm {command}")
    assert f"\n    {command} " in overview
    assert len(own.splitlines()) > 5


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out.startswith("aiocomm 0.")
