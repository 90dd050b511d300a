import contextlib

import pytest

from tests.cli.command import AIOCOMM, Launch, environment, script


@pytest.fixture
def launch(tmp_path):
    """launch(options, body, *arguments) starts `aiocomm run` on a script with that body."""
    with contextlib.ExitStack() as stack:

        def start(options, body, *arguments, variables=None, under=(), **popen):
            path = tmp_path / "script.py" if body is None else script(tmp_path, body)
            command = [*under, *AIOCOMM, "run", *options.split(), path, *arguments]
            return stack.enter_context(Launch(command, env=environment(tmp_path, **variables or {}), **popen))

        yield start
