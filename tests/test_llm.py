"""`despina.LLM`, with no server."""

import expected
import psutil
import pytest
from checkpoints import SMOLLM
from expected import CAPITAL, COUNT, DAYS

import despina

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def llm():
    before = set(psutil.Process().children())
    with despina.LLM(SMOLLM, device="cpu", max_seq_len=1024, max_batch_size=2) as made:
        (engine,) = set(psutil.Process().children()) - before
        yield made
    assert not engine.is_running()
    with pytest.raises(despina.Unavailable, match="closed"):
        made.generate(CAPITAL)


def test_the_public_names():
    assert sorted(despina.__all__) == [
        *("Completion", "DespinaError", "InvalidRequest", "LLM", "Logprob", "StartupError"),
        *("ToolCall", "Unavailable", "__version__"),
    ]
    assert all(getattr(despina, name) for name in despina.__all__)


def test_generate(llm):
    results = llm.generate([CAPITAL, DAYS], max_tokens=8, temperature=0, n=2)
    wanted = [expected.greedy_text(prompt, 8) for prompt in (CAPITAL, CAPITAL, DAYS, DAYS)]
    assert [(each.index, each.text) for each in results] == list(enumerate(wanted))


def test_chat_and_its_stream(llm):
    (whole,) = llm.chat(QUESTION, temperature=0)
    pieces = list(llm.chat_stream(QUESTION, temperature=0))
    assert "Paris" in whole.text and "".join(piece.text for piece in pieces) == whole.text
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["stop"]


def test_logprobs_are_the_same_bits_in_prefill_and_in_decode(llm):
    (decoded,) = llm.generate([5], max_tokens=300, seed=0, logprobs=3, ignore_eos=True)
    (scored,) = llm.generate([5, *decoded.token_ids], max_tokens=1, prompt_logprobs=3)
    assert scored.prompt_logprobs == decoded.logprobs


def test_errors(llm):
    with pytest.raises(despina.InvalidRequest, match="Did you mean 'temperature'"):
        llm.generate(COUNT, temprature=0)
    with pytest.raises(despina.StartupError, match="is not a folder"):
        despina.LLM("./no/such/model")
