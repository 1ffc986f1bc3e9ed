"""vLLM's metrics, as routers and dashboards read them."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import pytest
from prometheus_client.parser import text_string_to_metric_families
from scripted import ScriptedServer, scripted_server
from servers import wait_until, web

from despina.protocol.attachments import Adapter


def scrape(server):
    families = text_string_to_metric_families(web.get(f"{server.url}/metrics").text)
    return [x for family in families for x in family.samples if x.name.startswith("vllm:")]


def values(server):
    return {
        f"{x.name[5:]} {x.labels.get('finished_reason', '')}".strip(): x.value
        for x in scrape(server)
    }


def test_the_counts_agree_with_the_usage(tiny_server):
    def complete(**fields):
        body = {"prompt": [*range(170, 270)], "max_tokens": 9, "temperature": 0, "ignore_eos": True}
        return web.post(f"{tiny_server.url}/v1/completions", json=body | fields).json()

    tiny_server.wait_until_idle()
    before = values(tiny_server)
    first, again = complete(), complete(n=2)
    tiny_server.wait_until_idle()
    after = values(tiny_server)
    hits = sum(x["usage"]["prompt_tokens_details"]["cached_tokens"] for x in (first, again))
    gains = {
        "prompt_tokens_total": 200,
        "prefix_cache_queries_total": 200,
        "prefix_cache_hits_total": hits,
        "generation_tokens_total": 27,
        "request_success_total length": 3,
        "request_success_total abort": 0,
        "request_prompt_tokens_sum": 300,
        "request_generation_tokens_sum": 27,
        "time_to_first_token_seconds_count": 3,
        "inter_token_latency_seconds_count": 24,
        "e2e_request_latency_seconds_count": 3,
    }
    assert {name: after[name] - before[name] for name in gains} == gains and hits > 50
    gauges = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
    assert [after[name] for name in gauges] == [0, 0, 0]
    (cache,) = (x.labels for x in scrape(tiny_server) if x.name == "vllm:cache_config_info")
    blocks = tiny_server.metric("nv_trt_llm_kv_cache_block_metrics", kv_cache_block_type="max")
    assert (cache["model_name"], int(cache["num_gpu_blocks"])) == (first["model"], blocks)


class WithAdapters(ScriptedServer):
    @asynccontextmanager
    async def serving(self, settings):
        async with super().serving(settings):
            self.llm.adapters = {name: Adapter(name.encode(), 8, name=name) for name in "ab"}
            yield self


@pytest.fixture
def scripted():
    with scripted_server(WithAdapters) as server:
        yield server
        server.reads.set()


def ask(server, timeout=30, **fields):
    body = {"prompt": "Hi"} | fields
    return web.post(f"{server.url}/v1/completions", json=body, timeout=timeout)


def test_a_stop_string_is_a_stop_and_a_failure_is_no_success(scripted):
    scripted.replies += ["One.", "One, two, three.", ValueError("It failed.")]
    replies = [ask(scripted), ask(scripted, stop=","), ask(scripted)]
    assert [each.status_code for each in replies] == [200, 200, 400]
    found = values(scripted)
    assert [found[f"request_success_total {x}"] for x in ("stop", "length", "abort")] == [2, 0, 0]


def test_an_adapter_is_listed_while_its_request_is_open(scripted):
    def listed():
        (info,) = (x.labels for x in scrape(scripted) if x.name == "vllm:lora_requests_info")
        return info["waiting_lora_adapters"], info["running_lora_adapters"], info["max_lora"]

    scripted.reads.clear()
    ask(scripted)  # The engine was already reading.
    with ThreadPoolExecutor() as threads:
        left = threads.submit(ask, scripted, model="b", timeout=1)
        wait_until(lambda: listed() == ("b", "", "4"))
        assert left.exception()
    wait_until(lambda: values(scripted)["request_success_total abort"] == 1)
    assert listed() == ("", "", "4")
