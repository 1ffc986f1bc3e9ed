"""Hand-offs and tensor parallelism with all ranks on one GPU."""

import numpy as np
import pytest
import torch
from checkpoints import small_qwen
from clients import openai_client
from clusters import SMALL_PROMPT, cluster_file, complete, tp
from engines import engine_for, run
from servers import assert_all_sleep, running_server, wait_until

from despina.engine.rank.collectives import NcclGroup, Store
from despina.protocol.generation import GenerateRequest, Sampling

pytestmark = pytest.mark.gpu
FLAGS = ["--device=cuda:0", "--dtype=float16", "--max-batch-size=4", "--max-num-tokens=64"]
FLAGS += ["--kv-cache-tokens=400000"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return small_qwen(tmp_path_factory.mktemp("model"), hidden_size=256, intermediate_size=512)


def assert_same_answer(server, single, prompt):
    """Up to a near tie, which rounding may settle either way."""
    got, want = (
        openai_client(each)
        .completions.create(model="", prompt=prompt, max_tokens=24, temperature=0, logprobs=2)
        .choices[0]
        .logprobs
        for each in (server, single)
    )
    for at, (ours, theirs) in enumerate(zip(got.tokens, want.tokens, strict=False)):
        assert got.token_logprobs[at] == pytest.approx(want.token_logprobs[at], abs=0.05)
        if ours != theirs:
            assert np.ptp(sorted(want.top_logprobs[at].values())[-2:]) < 0.05
            break
    return got.tokens == want.tokens


@pytest.mark.parametrize(
    ("context", "generation", "transport"), [(1, 1, "direct"), (2, 1, "tcp"), (1, 2, "direct")]
)
def test_a_cuda_cluster_answers_as_one_engine(model, tmp_path, context, generation, transport):
    path = cluster_file(tmp_path, model, tp(context), tp(generation))
    with (
        running_server(path, *FLAGS, env={"DESPINA_KV_TRANSPORT": transport}) as server,
        running_server(model, *FLAGS) as single,
    ):
        prompts = [SMALL_PROMPT[start:] * 2 for start in range(0, 140, 20)]
        assert sum(assert_same_answer(server, single, each) for each in prompts) >= 5
        decoded = server.metric("despina_worker_prompt_tokens_total", worker="generation-0")
        assert decoded == len(prompts) and not server.metric("despina_handoff_failures_total")
        assert_all_sleep(server.family())
        server.rank("context-0").kill()
        wait_until(lambda: not server.is_ready())
        wait_until(server.is_ready, 120)
        complete(server, [9] * 200)
        assert server.metric("despina_worker_handoffs_total") == len(prompts) + 1


def test_cuda_graphs_capture_nccl(model):
    """A group of one moves no data, but takes every path that a larger one takes."""
    requests = [
        GenerateRequest(SMALL_PROMPT[start:], Sampling(max_tokens=16, temperature=0, logprobs=0))
        for start in (0, 50, 140)
    ]
    limits = {"dtype": "float16", "max_batch_size": 4, "max_num_tokens": 64}
    group = NcclGroup(Store("127.0.0.1").inner, 0, 1, torch.device("cuda", 0))
    got, want = (run(engine_for(model, "cuda", each, **limits), requests) for each in (group, None))
    for ours, theirs in zip(got, want, strict=True):
        assert ours.token_ids == theirs.token_ids
        values = [[each.value for each in output.logprobs] for output in (ours, theirs)]
        assert values[0] == pytest.approx(values[1], abs=0.05)


def test_the_gpu_has_metrics_by_tritons_names(tmp_path):
    with running_server(small_qwen(tmp_path), "--device=cuda", "--kv-cache-tokens=1024") as server:
        used, total = (server.metric(f"nv_gpu_memory_{x}_bytes") for x in ("used", "total"))
        assert 2**27 < used < total and 0 <= server.metric("nv_gpu_utilization") <= 1
        assert (
            server.metric("nv_gpu_power_usage") > 0
            and server.metric("nv_energy_consumption_total") > 0
        )


def test_an_engine_on_a_gpu_wakes_no_openmp_team(model):
    """Its spinning threads would hold up those that fill grammars' bitmasks."""
    torch.set_num_threads(4)
    engine_for(model, "cuda", max_batch_size=4, max_num_tokens=64, kv_cache_tokens=1024)
    assert torch.get_num_threads() == 1
