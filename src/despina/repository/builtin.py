"""The repository that stands for a lone checkpoint."""

from collections.abc import Sequence

from tritonclient.grpc.model_config_pb2 import ModelConfig

from despina.repository.llm.features import Features
from despina.repository.llm.models import BuiltInTokenModel, TextModel
from despina.repository.llm.pooling import PoolingModel
from despina.repository.registry import Repository
from despina.repository.served import ServedModel
from despina.text.generator import TextGenerator


def checkpoint_repository(
    names: Sequence[str], llm: TextGenerator, rendezvous_port: int = 0
) -> Repository:
    """An LLM's models have the names and tensors of TensorRT-LLM's stock repository."""
    repository = Repository()
    repository.llms[names[0]], repository.rendezvous_port = llm, rendezvous_port
    repository.aliases = dict.fromkeys(names[1:], names[0])
    if llm.tokens.info.pooling:
        config = ModelConfig(name="pooling", backend="pooling")
        repository.models[config.name] = [ServedModel(PoolingModel(config, llm))]
        return repository
    features = Features(llm.tokens, llm.tokenizer)
    for model in (
        BuiltInTokenModel("tensorrt_llm", llm.tokens, features),
        TextModel("ensemble", llm, features),
        TextModel("tensorrt_llm_bls", llm, features),
    ):
        repository.models[model.config.name] = [ServedModel(model)]
    return repository
