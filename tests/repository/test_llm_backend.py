"""The `tensorrtllm` backend, in the repository that `despina init` writes and in the example."""

import re
import shutil
import statistics
import subprocess
import sys
import time

import expected
import numpy as np
import pytest
import tritonclient.grpc as grpc
from checkpoints import SMOLLM
from clients import (
    RefusedError,
    generate,
    grpc_stream,
    infer,
    inputs,
    openai_client,
    streamed,
    text,
)
from expected import CAPITAL, COUNT, DAYS
from repositories import DECOUPLED, ROOT
from servers import despina, running_server


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def add_parameters(path, **values):
    lines = (
        f'parameters {{ key: "{k}" value {{ string_value: "{v}" }} }}\n' for k, v in values.items()
    )
    path.write_text(path.read_text() + "".join(lines))


@pytest.fixture(scope="module")
def server(tmp_path_factory, small_checkpoint):
    """Beside what `init` writes, a second LLM that is not decoupled, in an ensemble of its own."""
    root = tmp_path_factory.mktemp("models")
    assert despina("init", SMOLLM, root).returncode == 0
    assert despina("check", root).stdout == "5 models, no faults.\n"
    add_parameters(root / "tensorrt_llm/config.pbtxt", max_tokens_in_paged_kv_cache=2560)
    edit(root / "first_sentence/config.pbtxt", "count: 2", "count: 1")
    small = shutil.copytree(root / "tensorrt_llm", root / "small") / "config.pbtxt"
    edit(small, DECOUPLED, 'input { name: "mrope" data_type: TYPE_INT32 dims: [1] optional: true }')
    edit(small, SMOLLM, str(small_checkpoint))
    add_parameters(small, fold_token_ids="TRUE", enable_kv_cache_reuse="false")
    whole = shutil.copytree(root / "ensemble", root / "whole") / "config.pbtxt"
    edit(whole, '"tensorrt_llm"', '"small"')
    with running_server(root) as running:
        yield running
        running.wait_until_idle()


def pieces(server, prompt, max_tokens, model="ensemble", **more):
    return generate(
        server, "generate_stream", model, text_input=prompt, max_tokens=max_tokens, **more
    )


def test_the_prompts_length_comes_with_every_piece(server):
    events = pieces(server, CAPITAL, 8, stream=True)
    assert len(events) > 1 and {event["prompt_tokens"] for event in events} == {5}
    assert (
        "".join(event["text_output"] for event in events) == " Paris. Paris is the largest city in"
    )


@pytest.mark.parametrize(
    ("prompt", "max_tokens", "more", "wanted"),
    [
        ("聪明聪明聪明聪明", 10, {}, "聪明聪明"),
        ("🦊🦊🦊🦊", 9, {}, "🦊🦊🦊"),
        (DAYS, 10, {"stop_words": " Saturday"}, " Thursday, Friday, Saturday"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_whole_characters_and_stop_words(server, prompt, max_tokens, more, wanted, stream):
    events = pieces(server, prompt, max_tokens, stream=stream, **more)
    assert "".join(event["text_output"] for event in events) == wanted


def test_spaces_that_a_lone_token_would_lose(small_checkpoint, tmp_path):
    assert despina("init", small_checkpoint, tmp_path).returncode == 0
    with running_server(tmp_path) as server:
        events = pieces(server, "aa ab", 12, stream=True)
        wanted = text(server, "openai", "aa ab", 12)
    assert wanted.count(" ") > 3 and "".join(event["text_output"] for event in events) == wanted


def test_bls_streams_work_again_and_again(server):
    prompt, wanted, seconds = CAPITAL, expected.greedy_text(CAPITAL, 2).encode(), []
    request = inputs(grpc, text_input=prompt, max_tokens=2000)
    for _ in range(50):
        began = time.monotonic()
        with grpc_stream(server) as stream:
            stream.client.async_stream_infer(
                "first_sentence", request, enable_empty_final_response=True
            )
            *replies, final = stream.until_final()
        seconds.append(time.monotonic() - began)
        assert b"".join(each.as_numpy("text_output").item() for each in replies) == wanted
        assert not final.get_response().outputs
    # Were the abandoned generations left running, the cache would fill, and later ones would wait.
    assert statistics.median(seconds[-10:]) < 5 * statistics.median(seconds[:10])
    server.wait_until_idle()


def test_a_repeated_prompt_gives_different_answers_from_one_prefill(server):
    prompt = expected.tokenizer().encode("Once upon a time, " * 12)

    def rows(value, dtype=np.int32):
        return np.array([value] * 4, dtype).reshape(4, -1)

    before = server.metric("despina_prompt_tokens_total", model="tensorrt_llm")
    replies = streamed(
        server,
        "tensorrt_llm",
        input_ids=rows(prompt),
        input_lengths=rows(len(prompt)),
        request_output_len=rows(24),
        runtime_top_k=rows(50),
        temperature=rows(2, np.float32),
    )
    assert len({each.as_numpy("output_ids").tobytes() for each in replies}) == 4
    after = server.metric("despina_prompt_tokens_total", model="tensorrt_llm")
    assert after - before == len(prompt) + 3


def test_a_model_that_is_not_decoupled_answers_a_batch_once(server):
    batch = {
        "input_ids": np.array([[5, 6, 7], [5 + 320 * 9, 6, 0]], np.int32),
        "input_lengths": np.array([[2], [2]], np.int32),
        "request_output_len": np.array([[4], [3]], np.int32),
    }
    (reply,) = streamed(server, "small", **batch)
    longer, folded = reply.as_numpy("output_ids")[:, 0].tolist()
    assert folded == [*longer[:3], -1]
    assert infer(server, grpc, "small", **batch).as_numpy("sequence_length").tolist() == [[4], [3]]
    assert server.metric("despina_prompt_tokens_total", model="small") == 8  # Nothing is reused.


@pytest.mark.parametrize("model", ["ensemble", "whole"])
@pytest.mark.parametrize("route", ["generate", "generate_stream"])
@pytest.mark.parametrize("stream", [False, True])
def test_every_mode_gives_text_or_names_the_setting(server, model, route, stream):
    def ask():
        return generate(server, route, model, text_input=COUNT, max_tokens=30, stream=stream)

    if stream and (model == "whole" or route == "generate"):
        with pytest.raises(RefusedError, match=r"[Ss]et stream to false"):
            ask()
    else:
        assert any(event["text_output"] for event in ask())


def test_what_the_backend_cannot_do_is_named(server):
    ids = {"input_ids": [2**31 - 1], "input_lengths": 1, "request_output_len": 1}
    with pytest.raises(RefusedError, match="fold_token_ids"):
        generate(server, model="tensorrt_llm", **ids)
    with pytest.raises(RefusedError, match="mrope is not supported"):
        generate(server, model="small", mrope=1, **ids)


def test_each_llm_is_on_the_openai_routes(server):
    client = openai_client(server)
    assert {model.id for model in client.models.list()} == {"small", "tensorrt_llm"}
    reply = client.completions.create(
        model="tensorrt_llm", prompt=CAPITAL, max_tokens=2, temperature=0
    )
    assert reply.choices[0].text == " Paris."
    blocks = "nv_trt_llm_kv_cache_block_metrics"
    sizes = [
        server.metric(blocks, model="tensorrt_llm", kv_cache_block_type=t)
        for t in ("max", "tokens_per")
    ]
    assert sizes[0] * sizes[1] == 2560


def test_the_speech_example_soaks(small_checkpoint, tmp_path):
    example = ROOT / "examples" / "speech"
    root = shutil.copytree(example / "models", tmp_path / "models")
    edit(root / "tensorrt_llm/config.pbtxt", SMOLLM, str(small_checkpoint))
    with running_server(root) as server:
        soak = [
            sys.executable,
            example / "soak.py",
            "--grpc",
            server.grpc,
            "--metrics",
            server.metrics,
        ]
        report = subprocess.run(soak, capture_output=True, text=True)
        generated = server.metric("despina_generated_tokens_total")
    assert report.returncode == 0, report.stderr
    first, *_, last = map(int, re.findall(r"memory (\d+) MB", report.stdout))
    assert last - first < 20
    assert generated < 660 * 20 + 40 * 750 / 2  # The abandoned streams stopped early.
