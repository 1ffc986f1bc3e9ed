"""The sampling defaults that `generation_config` and `override_generation_config` set."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from despina.errors import StartupError
from despina.models.files import read_json
from despina.protocol.generation import Sampling
from despina.protocol.options import options_of
from despina.protocol.settings import EngineSettings
from despina.system.spelling import did_you_mean, quoted
from despina.text.options import Options, sampling_fields

_DECLARED = options_of(Sampling) | options_of(Options)
_SAME_NAMES = """temperature top_p top_k min_p repetition_penalty presence_penalty frequency_penalty
    skip_special_tokens"""
# By their keys in generation_config.json.
_OPTIONS = {name: name for name in _SAME_NAMES.split()} | {"max_new_tokens": "max_tokens"}


@dataclass(frozen=True)
class Defaults:
    options: Mapping[str, Any] = field(default_factory=dict)
    caps_tokens: bool = False  # Whether their `max_tokens` also bounds a request's own.

    @classmethod
    def read(cls, checkpoint: Path, settings: EngineSettings) -> Self:
        """As in vLLM, a length is a bound if the operator chose it. Raises `StartupError`."""
        source, overrides = settings.generation_config, settings.override_generation_config or {}
        for key in overrides.keys() - _OPTIONS.keys():
            advice = did_you_mean(key, _OPTIONS) or f" It takes {', '.join(_OPTIONS)}."
            raise StartupError(f"override_generation_config cannot set {quoted(key)}.{advice}")
        is_folder = source not in ("auto", "none")
        path = (Path(source).expanduser() if is_folder else checkpoint) / "generation_config.json"
        stored = read_json(path) if is_folder or (source == "auto" and path.is_file()) else {}
        options = {}
        for key, value in (stored | overrides).items():
            if key in _OPTIONS and value is not None:
                name = _OPTIONS[key]
                place = "override_generation_config" if key in overrides else path
                options[name] = value
                value = sampling_fields({name: value}).get(name, value)
                if fault := _DECLARED[name].fault(value, f"{key} in {place}"):
                    raise StartupError(fault)
        return cls(options, caps_tokens=is_folder or "max_new_tokens" in overrides)

    def applied(self, given: Options) -> Options:
        """A beam search draws no samples, so it takes only the length."""
        if not self.options:
            return given
        searches = given.get("use_beam_search")
        merged: Any = {k: v for k, v in self.options.items() if k == "max_tokens" or not searches}
        merged |= given
        if self.caps_tokens and (most := self.options.get("max_tokens")):
            merged["max_tokens"] = min(merged["max_tokens"], most)
        return merged  # type: ignore[no-any-return]
