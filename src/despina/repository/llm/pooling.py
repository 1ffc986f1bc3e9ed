"""The `pooling` backend: an embedder or a cross-encoder as a tensor model."""

from tritonclient.grpc.model_config_pb2 import ModelConfig

from despina.errors import InvalidRequest, naming_fields
from despina.protocol.tensors import Array
from despina.repository.llm.signatures import declare_pooling
from despina.repository.model import InferRequest, InferResponse, Model, Responses
from despina.text import pooling
from despina.text.generator import TextGenerator

MAX_TEXTS = 4096


class PoolingModel(Model):
    """With a query it scores the texts, and without one it embeds them."""

    def __init__(self, config: ModelConfig, llm: TextGenerator) -> None:
        self.config, self.engine, self._llm = declare_pooling(config), llm.tokens, llm

    @property
    def ready(self) -> bool:
        return self._llm.tokens.ready

    async def infer(self, request: InferRequest) -> Responses:
        request.mark_started()
        given, options = request.inputs, pooling.EmbedOptions()
        if "truncate" in given and given["truncate"].all():
            options["truncate_prompt_tokens"] = -1
        texts = _texts("text_input", given["text_input"])
        with naming_fields({"prompt": "text_input"}):
            if "query" in given:
                queries = _texts("query", given["query"])
                outputs = {"score": (await pooling.score(self._llm, queries, texts, options))[0]}
            else:
                outputs = {"embedding": (await pooling.embed(self._llm, texts, options))[0]}
        yield InferResponse(outputs, final=True)


def _texts(name: str, tensor: Array) -> list[str]:
    if tensor.size > MAX_TEXTS:
        raise InvalidRequest(f"has {tensor.size} texts; the limit is {MAX_TEXTS}.", param=name)
    try:
        return [each.decode() for each in tensor.flat]
    except UnicodeError:
        raise InvalidRequest("is not valid UTF-8.", param=name) from None
