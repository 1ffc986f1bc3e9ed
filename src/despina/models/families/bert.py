"""The BERT encoders. RoBERTa and XLM-R count positions from after the padding token's id."""

from typing import Any, ClassVar

from despina.models.families.base import Family, Unsupported
from despina.models.specs import BlockSpec, Count, ModelSpec, Size
from despina.models.specs.pooling import DenseSpec, EncoderSpec

_RENAMES = ("bert.", ""), ("roberta.", ""), (".gamma", ".weight"), (".beta", ".bias")


class Bert(Family, kw_only=True):
    head_modules: ClassVar[tuple[str, str]] = "pooler.dense", "classifier"

    max_position_embeddings: Size = 512
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-12
    type_vocab_size: Size = 2
    position_embedding_type: str = "absolute"
    is_decoder: bool = False

    @property
    def first_position(self) -> int:
        return 0

    def model(self, **differences: Any) -> ModelSpec:
        if (self.hidden_act, self.position_embedding_type) != ("gelu", "absolute"):
            raise Unsupported(f"{self.hidden_act} with {self.position_embedding_type} positions")
        if self.is_decoder:
            raise Unsupported(f"{self.model_type} as a decoder")
        (inner, last), width = self.head_modules, self.hidden_size
        head = DenseSpec(inner, width, width, tanh=True), DenseSpec(last, width, 1)
        return super().model(
            encoder=EncoderSpec(self.type_vocab_size, self.first_position, head),
            max_position_embeddings=self.max_position_embeddings - self.first_position,
            norm_eps=self.layer_norm_eps,
            embedding="embeddings.word_embeddings",
            tie_word_embeddings=True,
            renames=_RENAMES,
        )

    def mixer(self, index: int) -> BlockSpec:
        return self.attention(index, module=f"encoder.layer.{index}.attention", rope=None)

    def activation(self) -> str:
        return "relu2"  # For sizes alone: like its GELU, that has no gate.


class Roberta(Bert, kw_only=True):
    head_modules: ClassVar[tuple[str, str]] = "classifier.dense", "classifier.out_proj"

    pad_token_id: Count = 1

    @property
    def first_position(self) -> int:
        return self.pad_token_id + 1
