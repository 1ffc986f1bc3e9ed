"""MiniLM and the ms-marco cross-encoder, through real clients, against sentence-transformers."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import tritonclient.grpc as grpc
from checkpoints import downloaded
from clients import infer, openai_client, vector
from repositories import ROOT
from sentence_transformers import CrossEncoder, SentenceTransformer
from servers import running_server, web

import despina

MINILM, MS_MARCO = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Cats sleep for most of the day.",
    "Berlin has about 3.7 million inhabitants.",
    "",
    "Größe, 大小 and 🙂 [SEP] too",
    "Berlin is known for its museums. " * 30,
]


@pytest.fixture(scope="module")
def embedder():
    with running_server(MINILM) as server:
        yield server
        server.wait_until_idle()


@pytest.fixture(scope="module")
def reranker():
    with running_server(MS_MARCO) as server:
        yield server


@pytest.fixture(scope="module")
def minilm():
    return SentenceTransformer(str(downloaded(MINILM)), device="cpu")


@pytest.fixture(scope="module")
def scores():
    return CrossEncoder(str(downloaded(MS_MARCO)), device="cpu").predict(
        [(QUERY, x) for x in TEXTS]
    )


def embed(server, given, **options):
    reply = openai_client(server).embeddings.create(model="any", input=given, **options)
    return np.array([each.embedding for each in reply.data], np.float32)


def post(server, route, **body):
    return web.post(f"{server.url}/{route}", json=body, timeout=60)


def test_embeddings_alone_and_in_a_crowd(embedder, minilm):
    together = embed(embedder, TEXTS)
    assert together == pytest.approx(minilm.encode(TEXTS), abs=1e-5)
    with ThreadPoolExecutor(10) as threads:
        crowd = [
            *threads.map(lambda text: embed(embedder, text, encoding_format="float"), TEXTS * 4)
        ]
    assert np.array_equal(np.concatenate(crowd), np.tile(together, (4, 1)))
    token_ids = minilm.tokenizer(TEXTS)["input_ids"]
    assert np.array_equal(embed(embedder, token_ids), together)
    usage = post(embedder, "v1/embeddings", input=TEXTS).json()["usage"]
    assert usage["prompt_tokens"] == sum(map(len, token_ids))
    result = infer(embedder, grpc, "pooling", text_input=vector(*TEXTS))
    assert np.array_equal(result.as_numpy("embedding"), together)


def test_fewer_dimensions_are_a_unit_vector(embedder, minilm):
    expected = minilm.encode(TEXTS[:2], truncate_dim=32, normalize_embeddings=True)
    assert embed(embedder, TEXTS[:2], dimensions=32) == pytest.approx(expected, abs=1e-5)


def test_a_long_text_is_refused_unless_it_may_be_cut(embedder, minilm):
    long = "Berlin is known for its museums. " * 200_000
    with pytest.raises(openai.BadRequestError, match=r"input at index 1 .* truncate_prompt_tokens"):
        embed(embedder, ["short", long])
    cut = embed(embedder, long, extra_body={"truncate_prompt_tokens": -1})
    assert cut == pytest.approx(minilm.encode([long[:5000]]), abs=1e-5)


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("v1/embeddings", {"input": []}, "input is empty"),
        ("v1/embeddings", {"input": ["a"] * 4097}, "1 to 4096 items"),
        ("v1/embeddings", {"input": [[5], [30522]]}, "token id 30522"),
        ("v1/embeddings", {"input": {"text": "a"}}, "input must be a string"),
        ("v1/embeddings", {"input": "a", "dimensions": 385}, "dimensions must be from 1 to 384"),
        ("v1/embeddings", {"input": "a", "prompt_name": "query"}, "the model has none"),
        ("v1/embeddings", {"input": "a", "truncate_prompt_tokens": 0}, "from 1 to 256"),
        ("rerank", {"query": "a", "documents": []}, "documents must have 1 to"),
        ("score", {"queries": ["a", "b"], "documents": ["c"] * 3}, "one for each"),
        ("v1/completions", {"prompt": "a"}, "Use /v1/embeddings"),
    ],
)
def test_bad_input_names_its_cause(embedder, route, body, cause):
    reply = post(embedder, route, **body)
    assert reply.status_code == 400 and cause in reply.json()["message"]


def test_the_wrong_kind_of_model_says_so(reranker, tiny_server):
    assert "Use rerank" in post(reranker, "v1/embeddings", input="a").text
    assert "--runner pooling" in post(tiny_server, "v1/embeddings", input="a").text


def test_rerank_and_score(reranker, scores):
    documents = [{"text": TEXTS[0]}, *TEXTS[1:]]
    results = post(reranker, "v2/rerank", query=QUERY, documents=documents, top_n=2).json()[
        "results"
    ]
    assert [(x["index"], x["document"]["text"]) for x in results] == [(1, TEXTS[1]), (4, TEXTS[4])]
    assert [x["relevance_score"] for x in results] == pytest.approx(scores[[1, 4]], abs=1e-4)
    data = post(reranker, "score", text_1=QUERY, text_2=TEXTS).json()["data"]
    assert [each["score"] for each in data] == pytest.approx(scores, abs=1e-4)
    result = infer(reranker, grpc, "pooling", query=vector(QUERY), text_input=vector(*TEXTS))
    assert result.as_numpy("score") == pytest.approx(scores, abs=1e-4)


def test_from_python(minilm):
    with despina.LLM(MINILM, device="cpu", show_progress=False) as llm:
        expected = minilm.encode([QUERY, *TEXTS])
        assert llm.embed([QUERY, *TEXTS]) == pytest.approx(expected, abs=1e-5)
        assert llm.score(QUERY, TEXTS) == pytest.approx(expected[1:] @ expected[0], abs=1e-5)


def test_the_rag_example_answers_from_the_right_passage():
    command = [sys.executable, ROOT / "examples/rag/run.py"]
    answer, source = subprocess.check_output(command, text=True).split("Source:")
    assert "40 minutes" in answer and "ferry" in source
