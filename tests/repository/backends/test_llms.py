"""Triton's `vllm` and `llmapi` models."""

import json

import pytest
from clients import RefusedError, generate, openai_client, streamed, vector
from repositories import write_config

from despina.repository.files.sources import read_source
from despina.repository.llm.engine_files import read_llm_options

PROMPT = "hello world"


def greedy(server, max_tokens):
    options = {"prompt": PROMPT, "max_tokens": max_tokens, "temperature": 0, "logprobs": 0}
    return openai_client(server).completions.create(model="vllm", **options)


def test_vllm_answers_after_the_prompt_with_its_own_default_length(backends):
    wanted = greedy(backends, 16)
    asked = dict.fromkeys(["return_finish_reason", "return_num_input_tokens"], True)
    parameters = {"stream": False, "temperature": 0}
    (reply,) = generate(backends, model="vllm", text_input=PROMPT, parameters=parameters, **asked)
    assert reply["text_output"] == PROMPT + wanted.choices[0].text
    assert reply["finish_reason"] == wanted.choices[0].finish_reason
    assert reply["num_input_tokens"] == wanted.usage.prompt_tokens and "logprobs" not in reply


def test_vllm_streams_what_is_new_in_every_sample(backends):
    wanted = greedy(backends, 6).choices[0]
    parameters = json.dumps({"temperature": "0", "max_tokens": 6, "n": 2, "logprobs": 1})
    asked = ["stream", "return_logprobs", "return_cumulative_logprob", "return_num_output_tokens"]
    given = {"text_input": vector(PROMPT), "sampling_parameters": vector(parameters)}
    replies = streamed(backends, "vllm", **given, **dict.fromkeys(asked, vector(True)))
    for sample in range(2):
        texts, counts, logprobs, sums = (
            [each.as_numpy(name)[sample] for each in replies]
            for name in ("text_output", "num_output_tokens", "logprobs", "cumulative_logprob")
        )
        assert b"".join(texts).decode() == wanted.text and sum(counts) == 6
        ranks = [x["rank"] for each in logprobs for at in json.loads(each) for x in at.values()]
        assert ranks == [1] * 6
        assert sums[-1] == pytest.approx(sum(wanted.logprobs.token_logprobs), abs=0.1)


def test_llmapi_is_greedy_and_streams_the_whole_text(backends):
    wanted = greedy(backends, 6).choices[0].text
    body = {"model": "llmapi", "text_input": PROMPT, "sampling_param_max_tokens": 6}
    assert generate(backends, **body)[0]["text_output"] == PROMPT + wanted
    events = generate(
        backends, "generate_stream", streaming=True, return_finish_reason=True, **body
    )
    assert all(wanted.startswith(each["text_output"]) for each in events)
    assert (events[-1]["text_output"], events[-1]["finish_reason"]) == (wanted, "length")


@pytest.mark.parametrize(
    ("model", "fields", "problem"),
    [
        ("vllm", {"temperatur": 0}, "Did you mean 'temperature'"),
        ("vllm", {"sampling_parameters": "[1"}, "must be a JSON object"),
        ("vllm", {"lora_name": "absent"}, "multi_lora.json"),
        ("vllm", {"image": "AAAA"}, "this model takes none"),
        ("vllm", {"embedding_request": "{}"}, "embedding_request is not supported"),
        ("vllm", {"stream": True, "exclude_input_in_output": False}, "true when streaming"),
        ("llmapi", {"sampling_param_best_of": 2}, "best_of is not supported"),
        ("llmapi", {"lora_name": "a"}, "lora_name is not supported"),
    ],
)
def test_what_would_change_the_answer_is_refused(backends, model, fields, problem):
    with pytest.raises(RefusedError, match=problem):
        generate(backends, model=model, text_input=PROMPT, **fields)


def test_model_json_has_the_meaning_of_vllms_flags(tmp_path):
    write_config(tmp_path, "model", 'backend: "vllm"')
    (folder := tmp_path / "model/1").mkdir()
    settings = {"model": "a/b", "max_num_seqs": 3, "enable_lora": "true", "swap_space": 4}
    settings |= {"nnodes": 2, "rope_scaling": {"factor": 2}, "dtyp": "half"}
    (folder / "model.json").write_text(json.dumps(settings, indent="\t"))
    (folder / "multi_lora.json").write_text('{"Doll": "/adapters/doll"}')
    options = read_llm_options(source := read_source(folder.parent))
    assert options.engine == {"max_batch_size": 3, "lora_modules": ("Doll=/adapters/doll",)}
    assert [each.message for each in source.diagnostics if each.fatal] == [
        "nnodes is not supported: it must be 1.",
        "rope_scaling.factor is not supported: use --hf-overrides.",
        "'dtyp' is not known. Did you mean 'dtype'?",
    ]
