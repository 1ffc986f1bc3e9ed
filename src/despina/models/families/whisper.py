"""Whisper. Its special tokens are in generation_config.json."""

from pathlib import Path
from typing import Any, Literal

import msgspec

from despina.errors import StartupError
from despina.models.files import read_json
from despina.models.specs import AttentionSpec, LayerSpec, MlpSpec, ModelSpec, Size
from despina.models.specs.speech import SpeechSpec
from despina.protocol.media import SpeechInfo, SpeechTokens


class Whisper(msgspec.Struct, kw_only=True):
    vocab_size: Size = 51865
    num_mel_bins: Size = 80
    d_model: Size = 384
    encoder_layers: Size = 4
    encoder_attention_heads: Size = 6
    encoder_ffn_dim: Size = 1536
    decoder_layers: Size = 4
    decoder_attention_heads: Size = 6
    decoder_ffn_dim: Size = 1536
    max_source_positions: Size = 1500
    max_target_positions: Size = 448
    activation_function: Literal["gelu"] = "gelu"
    tie_word_embeddings: bool = True
    dtype: str | None = None
    torch_dtype: str | None = None

    def model(self, tokens: SpeechTokens) -> ModelSpec:
        width = self.d_model
        encoder = self._layers(
            "encoder", self.encoder_layers, self.encoder_attention_heads, self.encoder_ffn_dim
        )
        decoder = self._layers(
            "decoder", self.decoder_layers, self.decoder_attention_heads, self.decoder_ffn_dim
        )
        blocks = (block for layer in encoder + decoder for block in layer if block)
        others = (self.vocab_size + 4 * self.decoder_layers * width) * width  # Cross-attention too.
        info = SpeechInfo(self.num_mel_bins, self.max_source_positions, tokens)
        return ModelSpec(
            model_type="whisper",
            vocab_size=self.vocab_size,
            hidden_size=width,
            max_position_embeddings=self.max_target_positions,
            layers=decoder,
            norm_eps=1e-5,
            tie_word_embeddings=self.tie_word_embeddings,
            dtype=self.dtype or self.torch_dtype or "float32",
            embedding="decoder.embed_tokens",
            renames=(("proj_out.", "lm_head."),),
            speech=SpeechSpec(encoder, info),
            stored_values=others + sum(each.num_parameters for each in blocks),
        )

    def _layers(self, half: str, count: int, heads: int, inner: int) -> tuple[LayerSpec, ...]:
        def layer(at: str) -> LayerSpec:
            place: dict[str, Any] = {"module": at, "norm": at, "hidden_size": self.d_model}
            dim = self.d_model // heads
            attention = AttentionSpec(
                num_heads=heads, num_kv_heads=heads, head_dim=dim, scale=1, rope=None, **place
            )
            # The activation is for sizes alone: like the GELU, that one has no gate.
            return LayerSpec(attention, MlpSpec(width=inner, activation="relu2", **place))

        return tuple(layer(f"{half}.layers.{index}") for index in range(count))


def read_whisper(folder: Path, config: dict[str, Any]) -> ModelSpec:
    path = folder / "generation_config.json"
    try:
        tokens = msgspec.convert(read_json(path), SpeechTokens)
    except msgspec.ValidationError as error:
        raise StartupError(
            f"{path} does not describe Whisper's tokens: {error}. Copy the one of the model that "
            "this was trained from."
        ) from None
    try:
        return msgspec.convert(config, Whisper).model(tokens)
    except (msgspec.ValidationError, ValueError) as error:
        raise StartupError(f"{folder / 'config.json'} cannot be served: {error}.") from None
