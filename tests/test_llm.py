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


def test_options_for_each_prompt(llm):
    own = [{"n": 2, "max_tokens": 2}, {"logprobs": 0}]
    results = llm.generate([CAPITAL, DAYS], per_prompt=own, max_tokens=4, temperature=0)
    wanted = [expected.greedy_text(*each) for each in ((CAPITAL, 2), (CAPITAL, 2), (DAYS, 4))]
    assert [(each.index, each.text) for each in results] == list(enumerate(wanted))
    assert [each.logprobs is None for each in results] == [True, True, False]
    pieces = llm.chat_stream(
        [QUESTION] * 2, per_prompt=[{"max_tokens": 1}, {}], max_tokens=2, temperature=0
    )
    assert sorted(each.index for each in pieces for _ in each.token_ids) == [0, 1, 1]
    with pytest.raises(despina.InvalidRequest, match="top_p at index 1 must be"):
        llm.generate([CAPITAL, DAYS], per_prompt=[{}, {"top_p": 2}])
    with pytest.raises(despina.InvalidRequest, match="per_prompt must be a list of 1"):
        llm.generate(CAPITAL, per_prompt=own)


def test_a_lower_priority_number_goes_first(llm):
    own = [{}] * 5 + [{"priority": -1}]
    pieces = llm.generate_stream([CAPITAL] * 6, per_prompt=own, max_tokens=6, ignore_eos=True)
    order = [each.index for each in pieces if each.finish_reason]
    assert order.index(5) < order.index(4)


def test_its_tokenizer_is_a_copy(llm):
    token_ids = llm.tokenizer.encode(CAPITAL)
    assert len(llm.tokenizer(CAPITAL, truncation=True, max_length=1).input_ids) == 1
    results = llm.generate([token_ids, CAPITAL], max_tokens=2, temperature=0)
    assert [each.text for each in results] == [expected.greedy_text(CAPITAL, 2)] * 2


def test_only_a_long_call_shows_progress(llm, monkeypatch, capsys):
    for long_call_s in (1000, 0):
        monkeypatch.setattr("despina.llm._LONG_CALL_S", long_call_s)
        llm.generate([CAPITAL, DAYS], max_tokens=1)
        assert ("Generating" in capsys.readouterr().err) == (long_call_s == 0)


def test_errors(llm):
    with pytest.raises(despina.InvalidRequest, match="Did you mean 'temperature'"):
        llm.generate(COUNT, temprature=0)
    with pytest.raises(despina.StartupError, match="is not a folder"):
        despina.LLM("./no/such/model")
