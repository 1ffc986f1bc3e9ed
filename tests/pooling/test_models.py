"""Embedders and cross-encoders against sentence-transformers, on small random checkpoints."""

import asyncio
import json

import numpy as np
import pytest
import torch
import transformers
from checkpoints import SMALL, write_bpe_tokenizer
from engines import engine_for
from families import DEVICES, on
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, processors

from despina.errors import StartupError
from despina.models.config import read_config
from despina.protocol.generation import TokenDelta
from despina.protocol.validation import validate
from despina.text import pooling
from despina.text.generator import TextGenerator
from despina.text.tokenizer import Tokenizer as DespinaTokenizer

LIMIT = 96
TEXTS = ["ab", "the quick brown fox", "one two " * 9, "a long text " * 40, "x"]
TRUNCATE = {"truncate_prompt_tokens": -1}
TOLERANCES = {"cpu": 2e-5, "cuda": 0.02}
# The model's type, its pooling, whether a Dense and a Normalize follow, and whether it is native.
EMBEDDERS = {
    "bert": ("bert", "mean", False, True, True),
    "roberta": ("roberta", "max", True, False, True),
    "xlm-r": ("xlm-roberta", "cls", False, True, True),
    "qwen3": ("qwen3", "lasttoken", True, True, True),
    "mpnet": ("mpnet", "mean", False, True, False),
    "qwen3 by its mean": ("qwen3", "mean", False, False, False),
}


def saved(auto_class, model_type, folder, **config):
    torch.manual_seed(0)
    sizes = SMALL | {"max_position_embeddings": 130, "pad_token_id": 1, "head_dim": 16}
    model = auto_class.from_config(transformers.AutoConfig.for_model(model_type, **sizes | config))
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            parameter.data.normal_(float("norm.weight" in name.lower()), 0.2)
    model.save_pretrained(folder)
    write_bpe_tokenizer(folder, 320)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    second = 1 if model_type in ("bert", "electra") else 0
    tokenizer.post_processor = processors.TemplateProcessing(
        "E $A E", f"E $A E $B:{second} E:{second}", [("E", 2)]
    )
    names = ["input_ids", "attention_mask", *["token_type_ids"] * second]
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="A", model_input_names=names
    ).save_pretrained(folder)
    return str(folder)


class InProcess:
    """A token generator that steps its engine when a result is awaited."""

    def __init__(self, folder, device):
        limits = {"max_seq_len": LIMIT, "max_num_tokens": 64, "max_batch_size": 3}
        self._engine = engine_for(folder, kv_cache_tokens=1024, **limits | on(device))
        self.info, self._pooled, self._count = self._engine.info, {}, 0

    def generate(self, request):
        validate(request, self.info)
        self._engine.submit(0, number := self._count, request)
        self._count += 1

        async def result():
            while number not in self._pooled:
                self._pooled |= getattr(self._engine.advance().get(0), "pooled", {})
            return TokenDelta(0, [], pooled=self._pooled[number])

        return type("Generation", (), {"__anext__": lambda _: result(), "cancel": lambda _: None})()


def served(folder, device="cpu"):
    return TextGenerator(DespinaTokenizer.load(folder), InProcess(folder, device))


def embedder(folder, model_type, mode, has_dense, normalises):
    body = modules.Transformer(saved(transformers.AutoModel, model_type, folder / "body"))
    parts = [body, modules.Pooling(64, mode), *[modules.Dense(64, 24)] * has_dense]
    parts += [modules.Normalize()] * normalises
    prompts = {"query": "find ", "document": "here "}
    model = SentenceTransformer(
        modules=parts, prompts=prompts, default_prompt_name="document", device="cpu"
    )
    model.max_seq_length = LIMIT
    model.save(str(folder), create_model_card=False)
    return model


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", EMBEDDERS)
def test_embeddings(name, device, tmp_path):
    *form, is_native = EMBEDDERS[name]
    model, llm = embedder(tmp_path, *form), served(tmp_path, device)
    assert bool(llm.tokens.info.warnings) != is_native
    for options in ({}, {"prompt_name": "query"}):
        vectors, _ = asyncio.run(pooling.embed(llm, TEXTS, TRUNCATE | options))
        assert vectors == pytest.approx(model.encode(TEXTS, **options), abs=TOLERANCES[device])
    scores, _ = asyncio.run(pooling.score(llm, TEXTS[:1], TEXTS, TRUNCATE))
    cosines = model.similarity(model.encode_query(TEXTS[:1]), model.encode_document(TEXTS))
    assert scores == pytest.approx(cosines[0].numpy(), abs=TOLERANCES[device])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model_type", ["bert", "xlm-roberta", "electra"])
def test_scores_of_pairs_that_are_truncated_as_the_tokenizer_would(model_type, device, tmp_path):
    classifier = transformers.AutoModelForSequenceClassification
    folder = saved(classifier, model_type, tmp_path, num_labels=1)
    queries, documents = zip(*((a, b) for a in TEXTS[1:4] for b in TEXTS[1:4]), strict=True)
    scores, _ = asyncio.run(pooling.score(served(tmp_path, device), queries, documents, TRUNCATE))
    reference = CrossEncoder(folder, max_length=LIMIT, device="cpu")
    expected = reference.predict([*zip(queries, documents, strict=True)])
    assert scores == pytest.approx(expected, abs=TOLERANCES[device]) and np.ptp(expected) > 0.01


def test_an_embedding_has_the_same_bits_in_any_batch(tmp_path):
    embedder(tmp_path, "bert", "mean", False, True)
    llm = served(tmp_path)
    alone = [asyncio.run(pooling.embed(llm, [each], TRUNCATE)).values[0] for each in TEXTS]
    assert np.array_equal(asyncio.run(pooling.embed(llm, TEXTS, TRUNCATE)).values, alone)


@pytest.mark.parametrize(
    ("file", "change", "named"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "weightedmean"}, "weightedmean"),
        ("1_Pooling/config.json", {"pooling_mode": ["cls", "mean"]}, "pooling mode"),
        ("1_Pooling/config.json", {"include_prompt": False}, "include_prompt"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.ReLU"}, "activation"),
        ("config.json", {"architectures": ["BertForSequenceClassification"]}, "2 labels"),
    ],
)
def test_what_would_change_the_vectors_is_refused(file, change, named, tmp_path):
    embedder(tmp_path, "bert", "mean", True, True)
    (tmp_path / file).write_text(json.dumps(json.loads((tmp_path / file).read_text()) | change))
    with pytest.raises(StartupError, match=named):
        read_config(tmp_path)


def test_the_runner_overrides_the_files(tmp_path):
    saved(transformers.AutoModelForCausalLM, "qwen3", tmp_path)
    assert not read_config(tmp_path).pooling
    assert read_config(tmp_path, runner="pooling").pooling.mode == "lasttoken"
    (tmp_path / "modules.json").write_text("[]")
    assert read_config(tmp_path).pooling and not read_config(tmp_path, runner="generate").pooling
