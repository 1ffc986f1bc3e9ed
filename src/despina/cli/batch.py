"""`despina batch`: a server with one client, which answers a file and stops."""

import secrets
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, BinaryIO

import typer

from despina.api.ports import Endpoint, Endpoints, Ports
from despina.batch.files import Line, Result, read_lines, resume
from despina.cli.banner import say
from despina.cli.flags import given_flags, with_flags
from despina.cli.serve import ModelOptions, server_of
from despina.cli.server_options import ServerOptions
from despina.errors import StartupError
from despina.protocol.messages import Progress
from despina.protocol.options import Option, options_of
from despina.protocol.settings import EngineSettings

if TYPE_CHECKING:
    from despina.cli.lifecycle import ServerSettings
    from despina.repository.registry import Repository

_TRUST = options_of(ServerOptions)["trust_remote_code"]
_REQUESTS_FOR_EACH_SLOT = 2  # So that one is always ready to take a finished one's place.


class BatchOptions(ModelOptions, frozen=True, kw_only=True):
    # fmt: off
    input_file: Annotated[Path | None, Option(
        "The requests, one on each line.", group="Files", vllm="-i",
    )] = None
    output_file: Annotated[Path | None, Option(
        "The answers. If it exists, the run resumes.", group="Files", vllm="-o",
    )] = None
    trust_remote_code: Annotated[bool, _TRUST] = False
    # fmt: on


HOLDERS = BatchOptions, EngineSettings


@with_flags(*HOLDERS)
def batch(
    context: typer.Context,
    model: Annotated[str, typer.Argument(metavar="MODEL", help="As for `despina serve`.")],
    **flags: Any,
) -> None:
    """Answer a JSONL file of requests in OpenAI's batch format."""
    from despina.cli.lifecycle import run

    run(lambda: _settings(model, *(given_flags(context, flags, each) for each in HOLDERS)))


def _settings(model: str, own: dict[str, Any], engine: dict[str, Any]) -> "ServerSettings":
    flags = BatchOptions(**own)
    if not (flags.input_file and flags.output_file):
        raise StartupError("Give --input-file and --output-file, or -i and -o.")
    key = secrets.token_hex()  # Other users of this machine can reach the port.
    options = ServerOptions(api_key=key, trust_remote_code=flags.trust_remote_code)
    shared = {name: own[name] for name in own.keys() & options_of(ModelOptions).keys()}
    settings = replace(server_of(model, shared, engine), options=options)
    if not settings.endpoints.http:  # Under a launcher, only the first task has clients.
        return settings
    lines = read_lines(flags.input_file, model)
    try:
        done = resume(flags.output_file, {line.id for line in lines})
        output = flags.output_file.open("ab")
    except OSError as error:
        raise _unwritable(flags.output_file, error) from None
    if not (left := [line for line in lines if line.id not in done]):
        say(f"All {len(lines):,} requests are answered in {flags.output_file}.")
        raise SystemExit
    job = partial(_answer, left, len(done), output, key)
    return replace(settings, endpoints=Endpoints(Endpoint("127.0.0.1", 0)), job=job)


async def _answer(
    lines: list[Line],
    earlier: int,
    output: BinaryIO,
    key: str,
    repository: "Repository",
    ports: Ports,
) -> None:
    from despina.batch.run import answer_all
    from despina.cluster.launch.progress import Stages

    assert ports.http
    url = f"http://{ports.http.address}"
    infos = [llm.tokens.info for llm in repository.llms.values()]
    for warning in (each for info in infos for each in info.warnings):
        say(f"Warning: {warning}", "yellow")
    concurrency = _REQUESTS_FOR_EACH_SLOT * max(sum(info.max_batch_size for info in infos), 1)
    counts = Counter(answered=earlier)

    def count(result: Result) -> None:
        counts["failed" if result.error else "answered"] += 1
        stages.show_count(Progress("Answering", counts.total(), earlier + len(lines)))

    try:
        with Stages() as stages:
            await answer_all(
                lines, output, url=url, api_key=key, concurrency=concurrency, on_result=count
            )
    except OSError as error:
        raise _unwritable(output.name, error) from None
    finally:
        left = earlier + len(lines) - counts.total()
        say(
            f"{output.name} has {counts['answered']:,} answers and {counts['failed']:,} failures."
            + f" Run this again for the other {left:,}." * bool(left)
        )


def _unwritable(path: Path | str, error: OSError) -> StartupError:
    return StartupError(f"{path} cannot be written: {error.strerror}.")
