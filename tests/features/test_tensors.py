"""The features by Triton's names, through two context ranks that hand off to a generation rank."""

import json
import re

import numpy as np
import openai
import pytest
import torch
import tritonclient.grpc as grpc
from adapters import as_tensors
from clients import generate, infer, openai_client, streamed
from servers import refusal, running_server

PROMPT = np.random.default_rng(1).integers(3, 323, 70).tolist()
CLUSTER = """
model: {folder}
lora_modules: [first={folder}/all, second={folder}/some]
context_servers: {{num_instances: 1, tensor_parallel_size: 2}}
generation_servers: {{num_instances: 1}}
"""


@pytest.fixture(scope="module")
def cluster(small, tmp_path_factory):
    (file := tmp_path_factory.mktemp("cluster") / "cluster.yaml").write_text(
        CLUSTER.format(folder=small.folder)
    )
    with running_server(file) as running:
        yield running
        running.wait_until_idle()
        assert running.metric("despina_worker_handoffs_total") > 5
        assert running.metric("despina_handoff_failures_total") == 0


def ask(server, prompt=PROMPT, length=8, **more):
    given = {"input_ids": prompt, "request_output_len": length, "exclude_input_in_output": True}
    return infer(server, grpc, "tensorrt_llm", **given | more).as_numpy


def greedy(model, length=8, prompt=PROMPT, **options):
    made = model.generate(
        input_ids=torch.tensor([prompt]), max_new_tokens=length, eos_token_id=None, **options
    )
    return made[:, len(prompt) :].tolist()


def test_logits_counts_and_times(cluster, small):
    flags = "context_logits generation_logits perf_metrics num_input_tokens num_output_tokens"
    asked = {f"return_{name}": True for name in flags.split()}
    output = ask(cluster, **asked)
    wanted = small.model(torch.tensor([PROMPT + greedy(small.model)[0]])).logits.numpy()
    np.testing.assert_allclose(output("context_logits"), wanted[:, :70], atol=2e-4)
    np.testing.assert_allclose(output("generation_logits"), wanted[None, :, 69:-1], atol=2e-4)
    assert [output(f"num_{x}_tokens").tolist() for x in ("input", "output")] == [[[70]], [[8]]]
    assert output("output_log_probs") is None
    moments = ("arrival", "first_scheduled", "first_token", "last_token")
    assert (np.diff([output(f"{each}_time_ns").item() for each in moments]) > 0).all()
    blocks = [output(f"kv_cache_{x}_blocks").item() for x in ("reused", "alloc_new", "alloc_total")]
    assert blocks == [2, 1, 3]

    given = {"input_ids": PROMPT, "request_output_len": 8, "streaming": True}
    replies = streamed(cluster, "tensorrt_llm", **given, **asked)
    pieces = np.concatenate([each.as_numpy("generation_logits") for each in replies], 2)
    assert (pieces == output("generation_logits")).all()
    assert all(each.as_numpy("acceptance_rate") == 0 for each in replies)


def test_beams(cluster, small):
    options = {"num_beams": 3, "num_return_sequences": 3, "length_penalty": 0.0}
    wanted = greedy(small.model, **options)
    output = ask(cluster, beam_width=3, return_log_probs=True, return_generation_logits=True)
    assert output("output_ids").tolist() == [wanted]
    assert output("sequence_length").tolist() == [[8] * 3]
    logits = torch.tensor(output("generation_logits"))[0].log_softmax(-1)
    totals = logits.gather(2, torch.tensor(wanted)[..., None]).sum((1, 2))
    np.testing.assert_allclose(output("cum_log_probs")[0], totals, atol=1e-3)
    assert ask(cluster, beam_width=3, num_return_sequences=2)("output_ids").tolist() == [wanted[:2]]
    (reply,) = streamed(
        cluster, "ensemble", text_input=" ab", max_tokens=4, beam_width=3, stream=True
    )
    assert len(set(reply.as_numpy("text_output"))) == 3


def test_adapters_as_tensors_and_by_name(cluster, small):
    task, tuned = np.uint64([[7]]), small.adapted["all"]
    with pytest.raises(grpc.InferenceServerException, match="lora_task_id is 7, which is not"):
        ask(cluster, lora_task_id=task)
    assert greedy(tuned) != greedy(small.model)
    for given in (as_tensors(tuned), {}):
        assert ask(cluster, lora_task_id=task, **given)("output_ids")[0].tolist() == greedy(tuned)
    assert ask(cluster)("output_ids")[0].tolist() == greedy(small.model)
    cut = as_tensors(tuned) | {"lora_weights": as_tensors(tuned)["lora_weights"][..., :99]}
    with pytest.raises(grpc.InferenceServerException, match="module 1 at rank 8 takes 1024"):
        ask(cluster, **cut)

    client = openai_client(cluster)
    assert [each.id for each in client.models.list()][1:] == ["first", "second"]
    for name, model in ("first", tuned), ("second", small.adapted["some"]):
        reply = client.completions.create(
            model=name, prompt=PROMPT, max_tokens=1, logprobs=0, temperature=0
        )
        best = model(torch.tensor([PROMPT])).logits[0, -1].log_softmax(-1).max().item()
        assert reply.choices[0].logprobs.token_logprobs == pytest.approx([best], abs=2e-4)
    with pytest.raises(openai.NotFoundError, match="first, second"):
        client.completions.create(model="frist", prompt=PROMPT)


def test_one_pair_for_q_k_and_v(cluster):
    random = np.random.default_rng(0)
    a, *bs = (random.normal(0, 0.3, size) for size in (128, 128, 64, 64))
    apart = [np.pad(np.append(a, b), (0, 128 - len(b))) for b in bs]
    forms = [
        ([np.concatenate([a, *bs])], [[0, 1, 2]]),
        (apart, [[1, 1, 2], [2, 1, 2], [3, 1, 2]]),
    ]
    fused, split = (
        ask(cluster, lora_weights=np.float16([rows]), lora_config=np.int32([config]))("output_ids")
        for rows, config in forms
    )
    assert fused.tolist() == split.tolist() != ask(cluster)("output_ids").tolist()


def test_embeddings(cluster, small):
    words = small.model.get_input_embeddings().weight
    for prompt in (PROMPT, PROMPT[::-1]):
        table = words[prompt].half()
        output = ask(
            cluster,
            list(range(323, 393)),
            prompt_embedding_table=table[None].numpy(),
            prompt_vocab_size=70,
            return_generation_logits=True,
        )
        wanted = small.model(inputs_embeds=table.float()[None]).logits[0, -1]
        np.testing.assert_allclose(output("generation_logits")[0, 0, 0], wanted, atol=2e-4)


@pytest.mark.parametrize("right", [0, 2, 5])
def test_a_draft_gives_its_right_tokens_and_one_more(cluster, small, right):
    (wanted,) = greedy(small.model)
    draft = [*wanted[:right], *(token + 1 for token in wanted[right:5])]
    output = ask(cluster, length=6, draft_input_ids=draft, return_perf_metrics=True)
    assert output("output_ids").tolist() == [[wanted[: right + 1]]]
    assert output("acceptance_rate").item() == pytest.approx(right / 5)


@pytest.mark.parametrize(
    ("kind", "grammar", "pattern"),
    [("regex", "(ab|c){4}", "(ab|c){4}"), ("ebnf_grammar", 'root ::= "x" [a-c] "y"', "x[a-c]y")],
)
def test_grammars(cluster, kind, grammar, pattern):
    given = {"guided_decoding_guide_type": kind, "guided_decoding_guide": grammar}
    (reply,) = generate(cluster, text_input=" ab cd", max_tokens=30, top_k=50, **given)
    assert re.fullmatch(f" ab cd{pattern}", reply["text_output"])


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"use_dora": True}, "it has use_dora"), ({"peft_type": "IA3"}, "peft_type is not LORA")],
)
def test_an_adapter_of_another_kind_is_refused(small, tmp_path, change, reason):
    config = json.loads((small.adapters["all"] / "adapter_config.json").read_text())
    (tmp_path / "adapter_config.json").write_text(json.dumps(config | change), "utf-8-sig")
    weights = "adapter_model.safetensors"
    (tmp_path / weights).symlink_to(small.adapters["all"] / weights)
    assert reason in refusal(small.folder, "--lora-modules", f"bad={tmp_path}")
