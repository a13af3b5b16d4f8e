"""Running the `memviz` command."""

import json
import subprocess
import sys

from typer.testing import CliRunner

from memviz.cli import app


def run(*arguments, **options):
    command = [sys.executable, "-m", "memviz", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def answer(*arguments, **options):
    done = run(*arguments, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def answer_here(*arguments):
    """From this process, which has the framework imported already."""
    done = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert done.exit_code == 0, done.stderr
    return json.loads(done.stdout)
