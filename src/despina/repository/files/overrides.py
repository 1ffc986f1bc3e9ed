"""What a client may change, when it loads a model with a config of its own."""

import re
from pathlib import Path

from tritonclient.grpc.model_config_pb2 import ModelConfig

from despina.repository.config import parameters_of
from despina.repository.files.sources import Source, read_source

_PLACES = "gpt_model_path", "tokenizer_dir", "lora_modules", "EXECUTION_ENV_PATH"


def check_override(source: Source) -> None:
    """It may name no file outside the model's folder, but for those that config.pbtxt names."""
    own, folder = read_source(source.folder).config, source.folder.resolve()
    name = source.config.default_model_filename
    if name != own.default_model_filename and Path(name).name != name:
        source.fault("default_model_filename must be a file's name alone.")
    for name in _data_files(source.config) - _data_files(own):
        if Path(name).name != name or "\0" in name:
            source.fault(f"{name!r} must be a file's name alone.")
            source.readable = False
    stored = parameters_of(own)
    for key, value in parameters_of(source.config).items():
        is_path = key in _PLACES or re.match(r"\s*[/~]", value) or ".." in value.split("/")
        if is_path and value != stored.get(key):
            listed = (
                [x.partition("=")[2] for x in value.split(",")]
                if key == "lora_modules"
                else [value]
            )
            paths = (x.strip().replace("$$TRITON_MODEL_DIRECTORY", str(folder)) for x in listed)
            if not all("\0" not in x and Path(x).resolve().is_relative_to(folder) for x in paths):
                source.fault(
                    f"{key} may name only what lies in the model's folder. Edit config.pbtxt."
                )
                source.readable = False


def _data_files(config: ModelConfig) -> set[str]:
    states = config.sequence_batching.state
    return {
        *(each.data_file for state in states for each in state.initial_state),
        *(x.input_data_file for sample in config.model_warmup for x in sample.inputs.values()),
        *(each.label_filename for each in config.output),
    }
