"""`EXECUTION_ENV_PATH`: running a Python model with an interpreter and packages of its own."""

import asyncio
import os
import subprocess
import sys
import tarfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from despina import errors
from despina.errors import StartupError
from despina.repository.config import parameters_of
from despina.repository.files.sources import Source
from despina.repository.python.forks import ForkServer

_PROBE_TIMEOUT_S = 120


def environment_path(source: Source) -> Path | None:
    path = parameters_of(source.config).get("EXECUTION_ENV_PATH")
    if not path or source.kind != "python":
        return None
    return Path(path.replace("$$TRITON_MODEL_DIRECTORY", str(source.folder.absolute()))).absolute()


@asynccontextmanager
async def forks_in(path: Path) -> AsyncIterator[ForkServer]:
    """`path` is an environment's folder, or a conda-pack archive. Raises `StartupError`."""
    scratch = TemporaryDirectory(prefix="despina-env-", ignore_cleanup_errors=True)
    try:
        try:
            forks = await asyncio.to_thread(_prepare, path, Path(scratch.name))
        except (OSError, EOFError, tarfile.TarError, subprocess.SubprocessError) as error:
            output = getattr(error, "stderr", None) or error
            cause = str(output).strip().rpartition("\n")[2].rstrip(".")
            raise StartupError(
                f"EXECUTION_ENV_PATH cannot be used: {cause}. Give a folder or a tar archive with "
                "bin/python, of Python 3.11 or later, that has numpy. Unless its version is "
                f"{sys.version_info.major}.{sys.version_info.minor}, it also needs msgspec."
            ) from None
        try:
            yield forks
        finally:
            forks.close()
    finally:
        await asyncio.to_thread(scratch.cleanup)


def _prepare(path: Path, scratch: Path) -> ForkServer:
    if not path.is_dir():
        if not tarfile.is_tarfile(path):
            raise tarfile.ReadError(f"{path} is not a tar archive")
        with tarfile.open(path) as archive:
            archive.extractall(path := scratch / "env", filter="tar")
    python, lent = str(path / "bin" / "python"), scratch / "lent"
    variables = {name: each for name, each in os.environ.items() if name != "PYTHONHOME"}
    variables["PYTHONNOUSERSITE"] = "1"
    firsts = {"PATH": path / "bin", "LD_LIBRARY_PATH": path / "lib", "PYTHONPATH": lent}
    for name, first in firsts.items():
        variables[name] = os.pathsep.join(filter(None, [str(first), variables.get(name)]))

    def run(code: str) -> str:
        return subprocess.run(
            [python, "-c", code],
            env=variables,
            cwd=scratch,
            capture_output=True,
            text=True,
            errors="replace",
            check=True,
            timeout=_PROBE_TIMEOUT_S,
        ).stdout.strip()

    # Of the server's packages, it sees only these. msgspec is compiled for one version of Python.
    lent.mkdir()
    (lent / "despina").symlink_to(Path(errors.__file__).parent)
    if run("import sys; print(sys.implementation.cache_tag)") == sys.implementation.cache_tag:
        (lent / "msgspec").symlink_to(Path(msgspec.__file__).parent)
    run("import despina.python_backend.worker")
    return ForkServer(python, variables)
