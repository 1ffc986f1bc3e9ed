import json
from types import SimpleNamespace

import pytest
import typer
from typer.testing import CliRunner

from despina.cli.bench import bench as command


@pytest.fixture
def bench():
    """Runs the command in this process. Any exception that would be a traceback is raised."""
    app = typer.Typer()
    app.command()(command)

    def run(url, *flags):
        arguments = [url, "--json", "-", *map(str, flags)]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        report = json.loads(result.stdout) if result.stdout else None
        return SimpleNamespace(status=result.exit_code, report=report, text=result.stderr)

    return run
