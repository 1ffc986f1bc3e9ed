"""Describes despina's public surface as flat tables, for comparison with a release's.

To record a release, put its source on PYTHONPATH and run `python tests/surface.py FOLDER`.
"""

import argparse
import inspect
import json
import re
import shutil
import sys
import tempfile
import typing
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import grpc
import typer
from checkpoints import SMOLLM, small_qwen
from servers import running_server, web
from tritonclient.grpc.service_pb2 import DESCRIPTOR

import despina
from despina import cli
from despina.api.openai import requests
from despina.python_backend import pb_utils
from despina.repository.llm import signatures

MODEL, REGION = "/v2/models/ensemble", "/v2/systemsharedmemory/region/r"
VERSIONS = MODEL, f"{MODEL}/versions/1"
GETS = [
    *("/", "/despina/status", "/health", "/version", "/metrics"),
    *("/v1/models", "/v1/models/tensorrt_llm"),
    *("/v2", "/v2/health/live", "/v2/health/ready", "/v2/models/stats"),
    *(model + end for model in VERSIONS for end in ("", "/ready", "/config", "/stats")),
    *("/v2/systemsharedmemory/status", f"{REGION}/status", "/v2/cudasharedmemory/status"),
]
TEXT = {"text_input": "ab", "max_tokens": 2}
POSTS = {
    "/v1/completions": {"prompt": "ab", "max_tokens": 2},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "ab"}], "max_tokens": 2},
    **{f"{model}/{end}": TEXT for model in VERSIONS for end in ("generate", "generate_stream")},
    **{f"{model}/infer": {"inputs": []} for model in VERSIONS},
    "/v2/repository/index": {},
    **{f"/v2/repository/models/ensemble/{end}": {} for end in ("load", "unload")},
    f"{REGION}/unregister": {},
    **{f"/v2/cudasharedmemory/region/r/{end}": {} for end in ("register", "unregister")},
    **{f"/v2/{kind}sharedmemory/unregister": {} for kind in ("system", "cuda")},
}
STAND_INS = [
    "tritonserver",
    *(f"trtllm-serve {each}" for each in ("serve", "disaggregated", "disaggregated_mpi_worker")),
]
# What pb_utils imports for its own use.
NOT_FOR_MODELS = """Any Array DATATYPE_NUMBERS DTYPES Iterable Link as_bytes logging np requests
    split_strings to_bytes"""


def python_api():
    names = [name for name in despina.__all__ if name != "__version__"]
    described = {"__version__": type(despina.__version__).__name__}
    return described | dict(pair for x in names for pair in _described(x, getattr(despina, x)))


def triton_python_backend_utils():
    names = [x for x in vars(pb_utils) if x[0] != "_" and x not in NOT_FOR_MODELS.split()]
    return dict(pair for name in names for pair in _described(name, getattr(pb_utils, name)))


def _described(name, thing):
    if inspect.isclass(thing):
        for base in thing.__mro__[:-1]:
            if base.__module__.startswith(("despina", "builtins")):
                yield f"{name} is a {base.__name__}", True
        for member in dir(thing):
            if member[0] != "_" or member in ("__enter__", "__exit__"):
                yield from _described(f"{name}.{member}", getattr(thing, member))
    if inspect.isfunction(thing) or inspect.isclass(thing):
        with suppress(ValueError):  # An exception with no __init__ has no signature.
            yield from _parameters(name, inspect.signature(thing).parameters.values())
    else:
        yield name, thing if isinstance(thing, int | str) else "present"


def _parameters(name, parameters):
    yield f"{name} needs", [x.name for x in parameters if x.default is x.empty and _is_named(x)]
    for place, each in enumerate(parameters):
        if _is_named(each):
            kind = "keyword" if each.kind is each.KEYWORD_ONLY else f"argument {place}"
            default = "" if each.default is each.empty else f" = {each.default!r}"
            yield f"{name}({each.name})", kind + default
        elif typing.get_origin(each.annotation) is typing.Unpack:
            for option in typing.get_args(each.annotation)[0].__annotations__:
                yield f"{name}({option})", "keyword = None"


def _is_named(parameter):
    return parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)


def commands():
    """Each command's required arguments, and each flag with its default."""
    root, described = typer.main.get_command(cli._app), {}
    groups = {name: getattr(each, "commands", {}) for name, each in root.commands.items()}
    nested = {f"{group} {name}": each for group in groups for name, each in groups[group].items()}
    for name, command in {"despina": root, **root.commands, **nested}.items():
        described[f"{name} needs"] = sum(each.required for each in command.params)
        for each in command.params:
            shown = each.show_default if re.fullmatch(r"[\d.]+", str(each.show_default)) else None
            default = shown if each.default is None else each.default
            for flag in each.opts + each.secondary_opts:
                if flag.startswith("-"):
                    described[f"{name} {flag}"] = _flag(not each.is_flag, default)
    for name in STAND_INS:
        actions = parser_of(root, name)._actions
        described[f"{name} needs"] = sum(each.required for each in actions)
        for each in actions:
            for flag in each.option_strings:
                described[f"{name} {flag}"] = _flag(each.nargs not in (0, "?"), each.default)
    return described


def _flag(needs_value, default):
    with suppress(TypeError, ValueError):
        default = default if isinstance(default, bool) else f"{float(default):.12g}"
    return f"{'value' if needs_value else 'switch'} = {default}"


def parser_of(root, command):
    """Runs the command as far as the moment when it would read its flags."""
    with (
        patch("despina.cli.lifecycle.run", lambda read_settings: read_settings()),
        patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True) as parse,
        suppress(InterruptedError),
    ):
        parse.side_effect = InterruptedError
        root.main(command.split(), standalone_mode=False)
    return parse.call_args.args[0]


def openai_fields():
    bodies = {"completions": requests.CompletionRequest, "chat": requests.ChatRequest}
    return {
        f"{route} {name}": "required" if name in body.__required_keys__ else "optional"
        for route, body in bodies.items()
        for name in body.__annotations__
    }


def kserve_tensors():
    """Those of the built-in models."""
    configs = (
        signatures.model_config("tokens", signatures.TOKEN_INPUTS, signatures.TOKEN_OUTPUTS),
        signatures.model_config("text", signatures.TEXT_INPUTS, signatures.TEXT_OUTPUTS),
    )
    return {
        f"{config.name} {side} {each.name}": " ".join(str(each).split()[2:])
        for config in configs
        for side in ("input", "output")
        for each in getattr(config, side)
    }


def routes(server):
    """The HTTP routes and gRPC methods that exist, and those of them that succeed."""
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as segment:
        segment.truncate(8)
        region = {"key": f"/{Path(segment.name).name}", "offset": 0, "byte_size": 8}
        replies = [web.post(f"{server.url}{REGION}/register", json=region)]
    replies += [web.get(server.url + path) for path in GETS]
    replies += [web.post(server.url + path, json=body, timeout=60) for path, body in POSTS.items()]
    described = {}
    for reply in replies:
        route = f"{reply.request.method} {reply.url.path}"
        described[route] = reply.status_code not in (404, 405)
        described |= {f"{route} succeeds": True} if reply.is_success else {}
    service = DESCRIPTOR.services_by_name["GRPCInferenceService"]
    with grpc.insecure_channel(server.grpc) as channel:
        for method in service.methods:
            call = channel.stream_stream(f"/{service.full_name}/{method.name}")(iter([b""]))
            with suppress(grpc.RpcError):
                list(call)
            if call.code() != grpc.StatusCode.UNIMPLEMENTED:
                described[f"gRPC {method.name}"] = True
            if call.code() == grpc.StatusCode.OK:
                described[f"gRPC {method.name} succeeds"] = True
    return described


def metrics(server):
    """Each metric's type, and its labels."""
    web.post(f"{server.url}{MODEL}/generate", json=TEXT, timeout=60).raise_for_status()
    text = web.get(f"http://{server.metrics}/metrics").text
    described = dict(re.findall(r"^# TYPE (\S+) (\w+)", text, re.M))
    for name, labels in re.findall(r"^(\w+)\{(.*)\}", text, re.M):
        described |= {f"{name}{{{each}}}": "label" for each in re.findall(r'(\w+)="', labels)}
    return described


def tiny_checkpoint(folder):
    small_qwen(folder)
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    return folder


@contextmanager
def serving(stored_repository, checkpoint):
    """Serves a copy of the repository, with the checkpoint in the place of the one it names."""
    with tempfile.TemporaryDirectory() as copy:
        shutil.copytree(stored_repository, copy, dirs_exist_ok=True)
        for path in Path(copy).glob("*/config.pbtxt"):
            path.write_text(path.read_text().replace(SMOLLM, str(checkpoint)))
        with running_server(copy, "--max-seq-len=256", "--allow-client-shm") as server:
            yield server


OF_THE_PACKAGE = python_api, triton_python_backend_utils, commands, openai_fields, kserve_tensors
OF_A_SERVER = routes, metrics

if __name__ == "__main__":
    release = Path(sys.argv[1])
    surface = {part.__name__: part() for part in OF_THE_PACKAGE}
    with (
        tempfile.TemporaryDirectory() as scratch,
        serving(release / "models", tiny_checkpoint(Path(scratch))) as running,
    ):
        surface |= {part.__name__: part(running) for part in OF_A_SERVER}
    (release / "surface.json").write_text(json.dumps(surface, indent=1) + "\n")
