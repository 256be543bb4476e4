"""Short ways to run `autotune diagnose`."""

import json

import pytest
from typer.testing import CliRunner

from autotune.cli.main import app


def command(*arguments, input=None):
    result = CliRunner().invoke(app, ["diagnose", *map(str, arguments)], input=input, catch_exceptions=False)
    return result.exit_code, result.stdout, result.stderr


def words(*arguments):
    status, output, _ = command(*arguments)
    return status, " ".join(output.split())


def answers(*arguments, input=None):
    status, output, _ = command("--json", *arguments, input=input)
    return status, [json.loads(line, parse_constant=pytest.fail) for line in output.splitlines()]


def saved(path, text):
    path.write_text(text)
    return path
