"""The repository that stands for a lone checkpoint."""

from despina.repository.llm.models import TextModel, TokenModel
from despina.repository.registry import Repository
from despina.repository.served import ServedModel
from despina.text.generator import TextGenerator


def checkpoint_repository(name: str, llm: TextGenerator) -> Repository:
    """Its models have the names and tensors of TensorRT-LLM's stock repository."""
    models = [
        TokenModel("tensorrt_llm", llm.tokens),
        TextModel("ensemble", llm),
        TextModel("tensorrt_llm_bls", llm),
    ]
    return Repository(map(ServedModel, models), {name: llm})
