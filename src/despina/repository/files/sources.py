"""A model's files in a repository folder."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from google.protobuf import json_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from despina.errors import InvalidRequest
from despina.repository.files import pbtxt
from despina.repository.files.backends import RUNTIMES, implied_backend, is_llmapi
from despina.repository.files.folders import config_path, versions_in
from despina.repository.python.placement import fill_group_defaults
from despina.system.diagnostics import Diagnostic, read_text


@dataclass
class Source:
    folder: Path
    path: Path  # Of its config, which need not exist.
    text: str = ""
    config: ModelConfig = field(default_factory=ModelConfig)
    readable: bool = True
    diagnostics: list[Diagnostic] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def kind(self) -> str:
        """Its backend, or "ensemble"."""
        if self.config.platform.lower() == "ensemble" or self.config.HasField(
            "ensemble_scheduling"
        ):
            return "ensemble"
        return str(self.config.backend or self.config.platform)

    @property
    def versions(self) -> list[int]:
        """Those to serve. Git drops empty folders, so none means version 1."""
        present = sorted(int(each.name) for each in versions_in(self.folder)) or [1]
        policy = self.config.version_policy
        if policy.HasField("specific"):
            return [version for version in present if version in policy.specific.versions]
        return present if policy.HasField("all") else present[-(policy.latest.num_versions or 1) :]

    def fault(self, message: str, *near: str) -> None:
        """`near` are words of the config that lead to the line."""
        self.diagnostics.append(Diagnostic(self.path, pbtxt.line_of(self.text, *near), message))

    def ignore(self, message: str, *near: str, quiet: bool = False) -> None:
        line = pbtxt.line_of(self.text, *near)
        self.diagnostics.append(Diagnostic(self.path, line, message, fatal=False, quiet=quiet))

    def raise_faults(self) -> None:
        if faults := dict.fromkeys(str(each) for each in self.diagnostics if each.fatal):
            raise InvalidRequest("\n".join(faults))

    def completed(self, config_json: str) -> ModelConfig:
        """The config as the model's own `auto_complete_config` has left it."""
        return _with_defaults(_from_json(config_json), self)


def read_source(folder: Path, config_json: str = "") -> Source:
    """`config_json` stands in for config.pbtxt. Faults are recorded, not raised."""
    source = Source(folder, config_path(folder))
    config: ModelConfig | None = ModelConfig()
    try:
        if config_json:
            config = _from_json(config_json)
        elif source.path.exists():
            source.text = read_text(source.path)
            config, source.diagnostics = pbtxt.parse(source.path, source.text)
    except (OSError, InvalidRequest) as error:
        config = None
        source.fault(f"It cannot be read: {getattr(error, 'strerror', error)}.")
    source.readable = config is not None
    if config is not None:
        source.config = _with_defaults(config, source)
    return source


def model_file(source: Source, version: int) -> Path:
    return source.folder / str(version) / str(source.config.default_model_filename)


def _with_defaults(config: ModelConfig, source: Source) -> ModelConfig:
    config.name, config.backend = config.name or source.name, config.backend.lower()
    if config.HasField("ensemble_scheduling") or config.platform.lower() == "ensemble":
        config.platform = "ensemble"
    elif not config.backend:
        filename = config.default_model_filename
        config.backend = implied_backend(config.platform.lower(), filename, source.folder)
    if config.backend == "python" and is_llmapi(source.folder):
        config.backend = "llmapi"
    if runtime := RUNTIMES.get(config.backend):
        config.platform = config.platform or runtime.platform
        config.default_model_filename = config.default_model_filename or runtime.filename
        fill_group_defaults(config)
    if not config.version_policy.WhichOneof("policy_choice"):
        config.version_policy.latest.num_versions = 1
    batching = config.dynamic_batching
    if config.HasField("dynamic_batching") and config.max_batch_size > 0:
        batching.preferred_batch_size[:] = batching.preferred_batch_size or [config.max_batch_size]
    return config


def _from_json(config_json: str) -> ModelConfig:
    try:
        return json_format.ParseDict(json.loads(config_json), ModelConfig())
    except (ValueError, TypeError, RecursionError, json_format.ParseError) as error:
        problem = str(error).splitlines()[0].rstrip(".")[:300]
        raise InvalidRequest(f"the config in JSON is not valid: {problem}") from None
