"""The KServe routes and the built-in models, through `tritonclient`."""

import expected
import numpy as np
import pytest
import tritonclient.grpc as grpc
import tritonclient.http as http
from clients import RefusedError, generate, grpc_stream, infer, inputs, is_final, streamed, text
from expected import CAPITAL, COUNT, DAYS
from servers import web

MODELS = ["ensemble", "tensorrt_llm", "tensorrt_llm_bls"]


def ids(prompt):
    return expected.tokenizer().encode(prompt)


def new_ids(server, prompt, count, **values):
    values |= {
        "input_ids": ids(prompt),
        "request_output_len": count,
        "exclude_input_in_output": True,
    }
    return infer(server, grpc, "tensorrt_llm", **values).as_numpy("output_ids")[0, 0].tolist()


def test_descriptions_over_http(server):
    with http.InferenceServerClient(server.http) as client:
        assert client.is_server_live() and client.is_server_ready()
        assert all(map(client.is_model_ready, MODELS)) and not client.is_model_ready("other")
        assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
        assert [each["name"] for each in client.get_model_repository_index()] == MODELS
        first = {"name": "input_ids", "datatype": "INT32", "shape": [-1, -1]}
        assert client.get_model_metadata("tensorrt_llm", "1")["inputs"][0] == first
        config = client.get_model_config("ensemble")
        assert config["model_transaction_policy"] == {"decoupled": True}
        assert (config["input"][0]["data_type"], config["input"][0]["dims"]) == ("TYPE_STRING", [1])
        with pytest.raises(http.InferenceServerException, match=r"404.*unknown model: 'other'"):
            client.get_model_metadata("other")


def test_descriptions_over_grpc(server):
    with grpc.InferenceServerClient(server.grpc) as client:
        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready("ensemble") and not client.is_model_ready("ensemble", "2")
        assert client.get_server_metadata().name == "triton"
        assert [each.name for each in client.get_model_repository_index().models] == MODELS
        assert client.get_model_metadata("tensorrt_llm").outputs[0].name == "output_ids"
        assert client.get_model_config("ensemble").config.max_batch_size > 1
        with pytest.raises(grpc.InferenceServerException, match="NOT_FOUND"):
            client.get_model_config("other")


def test_statistics_and_metrics_count_a_request(server):
    def counts():
        with grpc.InferenceServerClient(server.grpc) as client:
            (counted,) = client.get_inference_statistics("ensemble").model_stats
        return np.array(
            [
                counted.inference_stats.success.count,
                server.metric("nv_inference_request_success_total", model="ensemble", version="1"),
                server.metric("despina_time_to_first_token_seconds_count"),
                server.metric("despina_time_between_tokens_seconds_bucket", le="+Inf"),
            ]
        )

    before = counts()
    text(server, "generate_stream", CAPITAL, 5)
    assert (counts() - before).tolist() == [1, 1, 1, 4]
    page = web.get(f"{server.url}/metrics").text
    assert "# TYPE nv_inference_count counter\nnv_inference_count{" in page


def test_gauges_show_a_running_request(server):
    with grpc_stream(server) as stream:
        stream.send("ensemble", text_input=COUNT, max_tokens=2000, stream=True)
        stream.receive()
        assert server.metric("nv_trt_llm_request_metrics", request_type="active") == 1
        assert server.metric("nv_trt_llm_kv_cache_block_metrics", kv_cache_block_type="used") > 0


def test_json_tensors_and_chosen_outputs(server):
    body = {
        "id": "mine",
        "inputs": [
            {"name": "input_ids", "datatype": "INT32", "shape": [1, 5], "data": [ids(CAPITAL)]},
            {"name": "request_output_len", "datatype": "INT32", "shape": [1, 1], "data": [2]},
        ],
        "outputs": [{"name": "sequence_length"}],
    }
    assert web.post(f"{server.url}/v2/models/tensorrt_llm/infer", json=body).json() == {
        "id": "mine",
        "model_name": "tensorrt_llm",
        "model_version": "1",
        "outputs": [{"name": "sequence_length", "datatype": "INT32", "shape": [1, 1], "data": [7]}],
    }


def test_a_token_stream_ends_with_its_last_data(server):
    paris, period = expected.greedy_ids(CAPITAL, 2)
    request = {"input_ids": ids(CAPITAL), "request_output_len": 9, "streaming": True}
    replies = streamed(server, "tensorrt_llm", end_id=period, **request)
    pieces = [reply.as_numpy("output_ids")[0, 0].tolist() for reply in replies]
    assert pieces in ([[paris], []], [[paris]])  # The second if the two tokens were merged.
    assert [reply.as_numpy("sequence_length").item() for reply in replies] == [*map(len, pieces)]


def test_only_the_text_models_know_the_checkpoints_eos(server):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = expected.tokenizer().apply_chat_template(
        question, tokenize=False, add_generation_prompt=True
    )
    wanted = expected.greedy_ids(prompt, 60)
    assert wanted[-1] == 2
    assert text(server, "generate", prompt, 60) == expected.greedy_text(prompt, 60)
    longer = new_ids(server, prompt, len(wanted) + 2)
    assert longer[:-2] == wanted and len(longer) == len(wanted) + 2


def test_word_lists_bias_and_minimum_length(server):
    plain = expected.greedy_ids(DAYS, 10)
    words = np.array([[[7, *plain[1:3]], [1, 3, -1]]], np.int32)
    none = np.array([[[0], [-1]]], np.int32)
    assert new_ids(server, DAYS, 10, stop_words_list=words, bad_words_list=none) == plain[:3]
    banned = new_ids(server, DAYS, 3, bad_words_list=words)
    assert banned[:2] == plain[:2] and banned[2] != plain[2]
    bias = np.zeros((1, 100), np.float32)
    bias[0, 77] = 200
    assert new_ids(server, DAYS, 3, embedding_bias=bias) == [77] * 3
    assert len(new_ids(server, DAYS, 9, embedding_bias=bias, end_id=77, min_length=4)) == 4
    boosted = {"embedding_bias_words": [" cat"], "embedding_bias_weights": [200.0]}
    assert text(server, "http", DAYS, 2, **boosted) == " cat cat"
    assert "Thursday" not in text(server, "generate", DAYS, 2, bad_words="Thursday")


def test_temperature_alone_is_greedy(server):
    assert new_ids(server, DAYS, 6, temperature=5.0) == expected.greedy_ids(DAYS, 6)


def test_requests_on_one_stream_run_at_once_and_fail_alone(server):
    with grpc_stream(server) as stream:
        stream.send("ensemble", "long", text_input=COUNT, max_tokens=2000)
        stream.send("other", "bad", text_input=COUNT)
        with pytest.raises(RefusedError, match="unknown model"):
            stream.receive()
        for number in range(20):
            stream.send("ensemble", str(number), text_input=CAPITAL, max_tokens=2)
        replies = stream.until_final(20)
    got = {reply.get_response().id: reply.as_numpy("text_output")[0] for reply in replies}
    assert got == {str(number): f"{CAPITAL} Paris.".encode() for number in range(20)}


def test_a_half_closed_stream_is_answered(server):
    with grpc_stream(server) as stream:
        stream.send("ensemble", text_input=CAPITAL, max_tokens=8)
        stream.client.stop_stream()
        assert is_final(stream.receive())


def test_the_stop_tensor_ends_a_request_successfully(server):
    with grpc_stream(server) as stream:
        stream.send(
            "tensorrt_llm", "a", input_ids=ids(COUNT), request_output_len=2000, streaming=True
        )
        stream.receive()
        stream.send("tensorrt_llm", "a", input_ids=[-5], request_output_len=0, stop=True)
        finals = [reply for reply in stream.until_final(2) if is_final(reply)]
    assert sorted(len(reply.get_response().outputs) for reply in finals) == [0, 2]


@pytest.mark.parametrize("protocol", [http, grpc])
@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"max_token": 3}, "has no input 'max_token'. Did you mean 'max_tokens'?"),
        ({"max_tokens": 3.0}, "max_tokens is FP32, but model 'ensemble' takes INT32."),
        ({"max_tokens": [1, 2]}, "max_tokens has shape [1, 2]"),
        ({"max_tokens": np.ones((2, 1), np.int32)}, "max_tokens has a batch of 2"),
        ({"max_tokens": 0}, "max_tokens must be at least 1"),
        ({"text_input": ""}, "text_input is empty"),
        ({"text_input": np.array([[b"\xff"]], object)}, "text_input is not UTF-8"),
        ({"runtime_top_p_decay": 0.5}, "top_p_decay is not supported. Leave it out, or send 1."),
    ],
    ids=lambda each: str(each)[:30],
)
def test_errors_name_the_tensor(smollm_server, protocol, values, message):
    with pytest.raises(protocol.InferenceServerException) as refusal:
        infer(smollm_server, protocol, "ensemble", **{"text_input": CAPITAL} | values)
    assert message in refusal.value.message()


def test_shared_memory_is_refused_by_name(smollm_server):
    (tensor,) = inputs(grpc, text_input=CAPITAL)
    tensor.set_shared_memory("region", 8)
    with (
        grpc.InferenceServerClient(smollm_server.grpc) as client,
        pytest.raises(grpc.InferenceServerException, match="shared_memory"),
    ):
        client.infer("ensemble", [tensor])


def test_generate_reads_nested_parameters_and_warns_of_unknown_ones(server):
    parameters = {"max_tokens": 2, "max_new_tokens": 9}
    (reply,) = generate(
        server, text_input=CAPITAL, stop_words="", bad_words=[], parameters=parameters
    )
    assert reply["text_output"] == f"{CAPITAL} Paris."
    assert "'max_new_tokens' is ignored" in server.output()
