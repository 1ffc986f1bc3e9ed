"""The checks that every family passes, against `transformers` holding the same random weights."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from queue import Queue
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from engines import engine_for, run
from msgspec.structs import replace

from despina.engine.cache.handoff.memory import run_offsets
from despina.engine.startup import Startup
from despina.kernels import cpu
from despina.models.group import Group
from despina.models.lora.reading import read_peft
from despina.protocol.attachments import Beams
from despina.protocol.control import CheckWeights, LoadWeights, Sleep, WakeUp
from despina.protocol.generation import GenerateRequest, Sampling
from despina.protocol.settings import EngineSettings

KERNELS = ["cpu", "reference", pytest.param("cuda", marks=pytest.mark.gpu)]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# The most that a log-probability may be off: some roundings of the precision, on values near 6.
TOLERANCES = {"cpu": 1e-4, "reference": 1e-4, "cuda": 0.03}
LIMITS = {"max_num_tokens": 48, "max_batch_size": 4, "max_seq_len": 512}


def prompt_of(length, seed=0):
    return np.random.default_rng(seed).integers(3, 320, length).tolist()


def on(device):
    return {"device": "cuda", "dtype": "float16"} if device == "cuda" else {"device": "cpu"}


def queued_ahead(folder, config, device="cpu", **settings):
    """An engine with two steps under way, as on a GPU. Also a list of its steps and results."""
    settings = (
        {"kv_cache_tokens": 1024, "speculative_config": config} | on(device) | LIMITS | settings
    )
    startup, steps = Startup(folder, EngineSettings(**settings)), []
    runner = startup.runner(Group())

    def launch(step, masks):
        steps.append((step, result := runner.launch(step, masks)))
        return result

    engine = startup.engine(SimpleNamespace(depth=2, launch=launch))
    steps.clear()
    return engine, steps


def assert_same_logprobs(model, prompts, outputs, kernels="cpu"):
    for prompt, output in zip(prompts, outputs, strict=True):
        tokens, tolerance = prompt + output.token_ids, TOLERANCES[kernels]
        reported = (output.prompt_logprobs or []) + output.logprobs
        with torch.no_grad():
            logits = model(torch.tensor([tokens]), use_cache=False).logits[0, :-1]
        exact, count = logits.log_softmax(-1), len(reported)
        assert count >= len(output.token_ids) > 0
        for row, token, logprob in zip(exact[-count:], tokens[-count:], reported, strict=True):
            ids, values = zip((token, logprob.value), *logprob.top, strict=True)
            assert values == pytest.approx(row[list(ids)].tolist(), abs=tolerance)
            assert values[1:] == pytest.approx(row.topk(20).values.tolist(), abs=tolerance)


def check_logprobs(model, folder, kernels, monkeypatch, **settings):
    """Of prompts in chunks, and of their outputs, in one batch."""
    if kernels == "reference":
        monkeypatch.setattr(cpu, "unavailable_reason", lambda: "a test says so")
    engine = engine_for(folder, kv_cache_tokens=1024, **on(kernels) | LIMITS | settings)
    assert engine.info.kernels == kernels
    assert not [each for each in engine.info.warnings if "plain PyTorch" not in each]
    prompts = [prompt_of(length, length) for length in (150, 1, 37)]
    sampling = Sampling(max_tokens=12, seed=0, logprobs=20, prompt_logprobs=20)
    outputs = run(engine, [GenerateRequest(prompt, sampling) for prompt in prompts])
    assert_same_logprobs(model, prompts, outputs, kernels)


def check_cache(model, folder, device="cpu"):
    """Prefix hits, several samples, beams, and preemption in a tiny cache."""
    engine = engine_for(folder, kv_cache_tokens=4096, **on(device) | LIMITS)
    stats, sampling = engine.scheduler.stats, Sampling(max_tokens=6, seed=1, logprobs=20)

    def computed(prompt, sampling=sampling, samples=1):
        before = stats.prompt_tokens
        outputs = run(engine, [GenerateRequest(prompt, sampling, samples)])
        assert_same_logprobs(model, [prompt] * samples, outputs, engine.info.kernels)
        return stats.prompt_tokens - before, prompt + outputs[0].token_ids

    first, block = prompt_of(300), engine.info.block_size
    assert computed(first, samples=3)[0] <= 300 + 2 * block
    count, conversation = computed(first, replace(sampling, max_tokens=2 * block + 9))
    assert count <= block
    assert computed(conversation + prompt_of(5))[0] <= block + 5
    computed(first[:200] + prompt_of(150, 1))
    assert computed(first[:200] + prompt_of(30, 2))[0] <= block + 30

    if device == "cpu":  # Near ties would go either way in 16 bits.
        beams = GenerateRequest(first[:70], Sampling(max_tokens=5), beams=Beams(3))
        asked = {"num_beams": 3, "max_new_tokens": 5, "eos_token_id": None, "do_sample": False}
        best = model.generate(torch.tensor([beams.prompt]), **asked)[0, 70:].tolist()
        assert run(engine, [beams])[0].token_ids == best

    limits = LIMITS | {"max_seq_len": 192}
    engine = engine_for(folder, kv_cache_tokens=192, **on(device) | limits)
    prompts = [prompt_of(9 + seed, seed) for seed in range(8)]
    outputs = run(engine, [GenerateRequest(x, replace(sampling, max_tokens=150)) for x in prompts])
    assert_same_logprobs(model, prompts, outputs, engine.info.kernels)
    check_offloading(model, folder, device)
    return engine.scheduler.stats.preemptions


def check_offloading(model, folder, device):
    engine = engine_for(folder, kv_cache_tokens=512, kv_offloading_size=0.1, **on(device) | LIMITS)
    for prompt in [prompt_of(300, seed) for seed in (0, 1, 2, 0)]:
        outputs = run(engine, [GenerateRequest(prompt, Sampling(max_tokens=2, logprobs=20))])
    assert_same_logprobs(model, [prompt], outputs, engine.info.kernels)
    assert engine.scheduler.stats.loaded_tokens >= 256


def check_lora(model, folder, modules, device="cpu"):
    """A row with an adapter and a row without, in one batch."""
    from adapters import adapted

    tuned = adapted(model, folder / "adapter", 0, r=4, target_modules=modules)
    engine = engine_for(folder, kv_cache_tokens=1024, **on(device) | LIMITS)
    adapter, prompt = read_peft(folder / "adapter", engine.info), prompt_of(60)
    sampling = Sampling(max_tokens=6, seed=0, logprobs=20)
    outputs = run(engine, [GenerateRequest(prompt, sampling, adapter=x) for x in (adapter, None)])
    for reference, output in zip((tuned, model), outputs, strict=True):
        assert_same_logprobs(reference, [prompt], [output], engine.info.kernels)


def check_update(model, folder, device="cpu"):
    """An engine that has run on other weights, and slept, answers as one that started on these."""
    earlier = copy.deepcopy(model)
    for parameter in earlier.parameters():
        parameter.mul_(torch.rand_like(parameter) / 2 + 0.5)
    earlier.save_pretrained(folder / "earlier")
    settings = EngineSettings(kv_cache_tokens=1024, enable_sleep_mode=True, **on(device) | LIMITS)
    startup = Startup(folder / "earlier", settings)
    engine = startup.engine(runner := startup.runner(Group()))
    control, sampling = startup.control(runner), Sampling(max_tokens=6, seed=0, logprobs=20)
    for commands, weights in (
        ([Sleep(1), WakeUp()], earlier),
        ([Sleep(2), WakeUp(), CheckWeights(str(folder)), LoadWeights(str(folder))], model),
    ):
        assert [control.run(each).error for each in commands] == [""] * len(commands)
        engine.scheduler.cache.clear()
        outputs = run(engine, [GenerateRequest(prompt_of(60), sampling)])
        assert_same_logprobs(weights, [prompt_of(60)], outputs, engine.info.kernels)


def check_ranks(model, folder, size=2, stages=1, **settings):
    """Each rank is a thread."""
    sizes = {"tp_size": size, "pp_size": stages}
    settings = EngineSettings(device="cpu", kv_cache_tokens=1024, **LIMITS | sizes | settings)
    startups = [Startup(folder, settings) for _ in range(size * stages)]
    groups = [each for _ in range(stages) for each in _thread_groups(size)]
    pipelines = chain(*zip(*(_thread_groups(stages) for _ in range(size)), strict=True))
    with ThreadPoolExecutor(len(startups)) as threads:
        runners = list(threads.map(Startup.runner, startups, groups, pipelines))

        def launch(step, masks):
            masks = [*masks]
            return [*threads.map(lambda runner: runner.launch(step, masks), runners)][-size]

        engine = startups[0].engine(SimpleNamespace(depth=stages, launch=launch))
        prompts = [prompt_of(length, length) for length in (150, 3)]
        sampling = Sampling(max_tokens=6, seed=0, logprobs=20)
        for _ in range(2):  # The second time, from the prefix cache.
            outputs = run(engine, [GenerateRequest(prompt, sampling) for prompt in prompts])
            assert_same_logprobs(model, prompts, outputs)
    assert engine.scheduler.stats.reused_blocks
    return engine.scheduler.stats


def check_handoff(model, folder, **settings):
    """The second engine computes only the last token of a prompt that the first has read."""
    settings = EngineSettings(device="cpu", kv_cache_tokens=1024, **LIMITS | settings)
    startups = [Startup(folder, settings) for _ in range(2)]
    context, generation = (each.engine(each.runner(Group())) for each in startups)
    source, target = (each.site().memory for each in startups)
    request = GenerateRequest(prompt_of(150), Sampling(max_tokens=6, seed=0, logprobs=20))
    context.submit(0, 0, replace(request, context_only=True))
    while not (outputs := context.advance()):
        pass
    ticket = outputs[0].tickets[0]
    generation.submit(0, 0, replace(request, ticket=ticket))
    assert generation.advance() is None
    fetch, leased = generation.due_fetches.pop(), context.scheduler.cache.leases.claim(ticket.lease)
    layout = source.layout
    runs = [
        memory.address + run_offsets(layout, blocks, 0, layout.heads)
        for memory, blocks in ((source, leased), (target, fetch.blocks))
    ]
    target.copy(*runs, layout.heads * layout.page_bytes)
    generation.scheduler.finish_fetch(fetch, 0.0)
    assert_same_logprobs(model, [request.prompt], run(generation, [], submitted=1))
    assert generation.scheduler.stats.prompt_tokens == 1


def _thread_groups(size):
    shared = threading.Barrier(size, timeout=60), [None] * size, [Queue() for _ in range(size)]
    return [_ThreadGroup(rank, *shared) for rank in range(size)] if size > 1 else [Group()]


class _ThreadGroup(Group):
    alone = capturable = False

    def __init__(self, rank, barrier, parts, inboxes):
        self.rank, self.size, self._barrier, self._parts = rank, len(parts), barrier, parts
        self._inboxes = inboxes

    def send(self, tensor):
        self._inboxes[self.rank + 1].put(tensor.clone())

    def receive(self, tensor):
        tensor.copy_(self._inboxes[self.rank].get(timeout=60))

    def all_gather(self, part):
        self._parts[self.rank] = part
        self._barrier.wait()
        gathered = torch.stack(self._parts)
        self._barrier.wait()
        return gathered

    def all_reduce(self, part):
        return self.all_gather(part).sum(0)

    def broadcast(self, tensor):
        tensor.copy_(self.all_gather(tensor)[0])

    def least(self, number):
        return int(self.all_gather(torch.tensor(number)).min())
