"""The scheduler and block pool, driving a stand-in device that checks every block it reads."""

import dataclasses
import zlib
from collections import defaultdict
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from despina.engine.cache.groups import CacheGroups
from despina.engine.engine import Engine
from despina.engine.schedule.pacing import StepCost
from despina.engine.schedule.scheduler import Scheduler
from despina.engine.steps import StepResult
from despina.protocol.attachments import Adapter, Beams
from despina.protocol.generation import (
    EngineInfo,
    GenerateRequest,
    Logprob,
    Sampling,
    SpeculationInfo,
    Ticket,
)

BLOCK, VOCAB_SIZE = 4, 5
COST = StepCost(least_s=0.006, row_s=2e-5, pair_s=1e-9, context_s=5e-8, sizes=(16, 256, 512, 1024))
SLOW_BUS = dataclasses.replace(COST, context_s=3e-5)  # About two blocks are loaded in a step.


def info(**limits):
    fixed = {"architecture": "", "device": "", "kernels": "reference", "dtype": ""}
    return EngineInfo(vocab_size=VOCAB_SIZE, block_size=BLOCK, **fixed, **limits)


def groups_of(limits, windows=(None,), snapshot_blocks=0):
    return CacheGroups(BLOCK, limits.max_num_tokens, windows, snapshot_blocks)


def with_room(limits, kinds):
    """As many spare blocks as the limits give a plain model, beyond what one sequence needs."""
    groups = groups_of(limits, *kinds)
    spare = limits.num_blocks - groups_of(limits).least_pool(limits.max_seq_len)
    return replace(limits, num_blocks=groups.least_pool(limits.max_seq_len) + spare), groups


def next_token(tokens, seed):
    return zlib.crc32(repr((tokens, seed)).encode()) % VOCAB_SIZE


def ranking(tokens):
    scores = [(each, -zlib.crc32(repr((tokens, each)).encode()) / 2**30) for each in range(5)]
    return sorted(scores, key=lambda each: -each[1])


class Device:
    """What a position or a state holds is the whole prefix that ends there, so any mix-up shows.

    A slot's states are those that it may go on from: after its last token, and after each draft.
    """

    def __init__(self, limits, groups=None):
        self.limits, self.groups = limits, groups or groups_of(limits)
        self.cache, self.slots, self.states = defaultdict(dict), {}, {}
        self.host, self.newest = {}, {}

    def store(self, pairs):
        self.host |= {target: dict(self.cache[source]) for source, target in pairs}

    def change(self, changes):
        self.store(changes.urgent_stores)
        for each in changes.arrivals:
            self.slots[each.slot] = each.tokens.tolist(), [[*x] for x in each.tables], each.seed
        for group, slot, index, block in changes.new_blocks:
            assert index == len(self.slots[slot][1][group])
            self.slots[slot][1][group].append(block)
        for slot, blocks in changes.saves:
            self.cache |= {block: {part: self.states[slot]} for part, block in enumerate(blocks)}
        for slot, blocks in changes.restores:
            parts = [self.cache[block][part] for part, block in enumerate(blocks)] or [[[]]]
            assert parts == parts[:1] * len(parts)
            self.states[slot] = parts[0]
        for sources, targets in changes.copies:
            self.cache |= zip(targets, [dict(self.cache[each]) for each in sources], strict=True)
        for slot, position, token in zip(*changes.sampled or (), strict=True):
            self.slots[slot][0][position:] = [int(token)]

    def run(self, step):
        """Copies to and from the host may come at any time in it, so the worst is taken."""
        self.change(changes := step.changes)
        self.cache |= {target: {} for _, target in changes.loads}
        result = self.compute(step)
        self.store(changes.stores)
        self.cache |= {target: dict(self.host[source]) for source, target in changes.loads}
        return result

    def compute(self, step):
        assert (not step.changes.are_work) <= step.spans.counts.sum() <= self.limits.max_num_tokens
        assert len(step.sampled) <= self.limits.max_samples
        spans, prefixes, last_slot = self.true_spans(step), [], None
        for slot, start, count in spans:
            tokens, tables, _ = self.slots[slot]
            for at in range(start, start + count):
                prefixes.append(tokens[: at + 1])
                for group, blocks in enumerate(tables):
                    self.cache[blocks[at // BLOCK]][at % BLOCK] = group, prefixes[-1]
            if self.groups.snapshot_blocks:
                assert tokens[:start] in self.states[slot]
                self.states[slot] = [*self.states[slot] * (slot == last_slot), prefixes[-1]]
            last_slot = slot
        for slot, start, count in spans:
            tokens, tables, _ = self.slots[slot]
            for group, window in enumerate(self.groups.windows):
                for at in range(max(start + 1 - window, 0) if window else 0, start + count):
                    held = self.cache[tables[group][at // BLOCK]][at % BLOCK]
                    assert held == (group, tokens[: at + 1])
        ends = [(spans[each][0], spans[each][1] + spans[each][2]) for each in step.sampled]
        sampled = [next_token(self.slots[at][0][:end], self.slots[at][2]) for at, end in ends]
        reports = {
            each.sample: Logprob(0, ranking(self.slots[slot][0][:end])[: each.top])
            for each in step.reports
            for slot, end in [ends[each.sample]]
        }
        accepted = [
            (slot, end + 1) in ends and self.slots[slot][0][end] == token
            for (slot, end), token in zip(ends, sampled, strict=True)
        ]
        for (slot, end), token in zip(ends, sampled, strict=True):
            if self.limits.num_stages == 1:  # Or else it is the first stage, which samples nothing.
                self.slots[slot][0][end : end + 1] = [token]
        if step.drafts:
            self.newest |= dict(
                x for x, goes_on in [*zip(ends, accepted, strict=True)][::-1] if not goes_on
            )
        scores = [
            [
                Logprob(0, [*prefixes[each.first_row + row], token])
                for row, token in enumerate(each.next_tokens)
            ]
            for each in step.scorings
        ]
        drafts = (
            [*map(partial(self.draft, step.drafts), step.drafts.next_slots)] if step.drafts else []
        )
        verified = np.array(accepted, bool), np.array(drafts, np.int32).T
        return StepResult(np.array(sampled, np.int32), reports, scores, (), *verified)

    def true_spans(self, step):
        spans = np.array(step.spans).T.tolist()
        if not (drafts := step.drafts):
            return spans
        for span in spans:
            if assumed := int(drafts.assumed[span[0]]):
                span[1] += self.newest[span[0]] - assumed
        rows = [(slot, start + index) for slot, start, count in spans for index in range(count)]
        for row, token in zip(drafts.given_rows, drafts.given_ids.tolist(), strict=True):
            slot, position = rows[row]
            self.slots[slot][0][position:] = [token]
        return spans

    def draft(self, drafts, slot):
        """It is right two times in three, and spoils the positions at which a drafter has KV."""
        (tokens, tables, seed), newest = self.slots[slot], self.newest[slot]
        assert newest <= drafts.next_assumed[drafts.next_slots == slot]
        del tokens[newest + 1 :]
        for at in range(newest, newest + drafts.num_next):
            for blocks in tables:
                self.cache[blocks[at // BLOCK]][at % BLOCK] = None
            is_wrong = zlib.crc32(bytes(tokens)) % 3 == 0
            tokens.append((next_token(tokens, seed) + is_wrong) % VOCAB_SIZE)
        assert len(tokens) <= self.limits.max_seq_len
        return tokens[newest + 1 :]


def expected_output(request, sample, max_seq_len):
    tokens, sampling = list(request.prompt), request.sampling
    if request.beams:
        return expected_beams(request, max_seq_len)[sample]
    while len(tokens) < min(max_seq_len, len(request.prompt) + sampling.max_tokens):
        tokens.append(next_token(tokens, sampling.seed + sample))
        output = tokens[len(request.prompt) :]
        if output[-1] in sampling.end_token_ids or output[-2:] in sampling.stop_sequences:
            break
        if request.draft is not None and output != request.draft[: len(output)]:
            break
    return output


def expected_beams(request, max_seq_len):
    """Nothing ends them early."""
    beams = [(0, request.prompt)]
    for _ in range(min(request.sampling.max_tokens, max_seq_len - len(request.prompt))):
        longer = [(total + x, [*ids, token]) for total, ids in beams for token, x in ranking(ids)]
        beams = sorted(longer, reverse=True)[: request.beams.width]
    return [ids[len(request.prompt) :] for _, ids in beams]


# Prompts often share their beginnings, or are the same.
prompts = st.builds(
    lambda shared, own: [1] * shared + own,
    st.integers(0, 16),
    st.lists(st.integers(0, 1), min_size=1, max_size=6),
)
samplings = st.builds(
    Sampling,
    max_tokens=st.integers(1, 30),
    seed=st.integers(0, 2),
    end_token_ids=st.sampled_from([[], [], [4]]),
    stop_sequences=st.sampled_from([[], [[2, 3]]]),
    prompt_logprobs=st.sampled_from([None, None, 0]),
)
adapters = st.sampled_from([None, None, *(Adapter(bytes([rank]), rank) for rank in (1, 2, 3))])
searches = st.builds(
    GenerateRequest,
    prompts,
    st.builds(Sampling, max_tokens=st.integers(1, 12)),
    st.integers(1, 2),
    beams=st.builds(Beams, st.integers(2, 4)),
)
drafts = st.none() | st.lists(st.integers(0, 4), max_size=3)
priorities = st.sampled_from([0, 0, -1, 1])
featured = searches | st.builds(
    GenerateRequest, prompts, samplings, adapter=adapters, draft=drafts, priority=priorities
)
speculations = st.builds(
    SpeculationInfo, st.sampled_from(["ngram", "mtp"]), st.integers(1, 6), st.booleans()
)
PLAIN = (None,), 0
mixed_groups = st.tuples(
    st.sampled_from([(None,), (1,), (6,), (None, 4), (5, None, 5), (None, None, 3, 9)]),
    st.sampled_from([0, 0, 1, 3]),
)
events = st.one_of(
    st.tuples(
        st.just("submit"),
        st.builds(GenerateRequest, prompts, samplings, st.integers(1, 3), priority=priorities),
    ),
    st.tuples(st.just("cancel"), st.integers(0, 100)),
    st.tuples(st.just("step"), st.integers(1, 8)),
)


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(
    st.lists(events | st.tuples(st.just("submit"), featured), min_size=10, max_size=40),
    st.integers(8, 24),
    st.integers(1, 6),
    st.integers(6, 30),
    st.integers(1, 3),
    st.fixed_dictionaries({"reuse_prefixes": st.booleans(), "may_preempt": st.booleans()}),
    st.just(PLAIN) | mixed_groups,
    st.booleans(),
    st.sampled_from([0, 3, 40, 400]),
    st.none() | speculations,
)
def test_no_block_or_request_is_lost(
    script,
    num_blocks,
    max_batch_size,
    max_num_tokens,
    depth,
    policy,
    kinds,
    is_pipeline,
    host,
    speculation,
):
    if speculation and is_pipeline:
        speculation = speculation._replace(method="ngram")
    limits = info(
        max_seq_len=32,
        max_batch_size=max_batch_size,
        max_num_tokens=max_num_tokens,
        num_blocks=num_blocks,
        num_host_blocks=host,
        max_lora_rank=4,
        num_stages=depth if is_pipeline else 1,
        speculation=speculation,
    )
    limits, groups = with_room(limits, kinds)
    if groups.snapshot_blocks:  # A recurrent state takes none of a request's own drafts.
        script = [(what, replace(x, draft=None) if what == "submit" else x) for what, x in script]
    cost = SLOW_BUS if host else COST
    scheduler, device = Scheduler(limits, cost, groups, **policy), Device(limits, groups)
    lazy = SimpleNamespace(depth=depth, launch=lambda step, _: partial(device.run, step))
    engine, drafted = Engine(limits, scheduler, lazy), set()
    owed, unscored = {}, {}  # By client and id: tokens still to come; the request.

    def advance():
        for client, outputs in (engine.advance() or {}).items():
            for each, scores in outputs.prompt_logprobs.items():
                prompt = unscored[client, each].pop().prompt
                assert [s.top for s in scores] == [prompt[: n + 1] for n in range(1, len(prompt))]
            for each, token in zip(outputs.ids, outputs.token_ids, strict=True):
                assert not unscored[client, each]
                assert token == owed[client, each].pop(0)
            for each in set(outputs.ids):
                if (client, each) in drafted and each in outputs.finished:
                    owed[client, each] = []  # A full step has no room for all of a draft.
                assert (each in outputs.finished) == (not owed[client, each])

    for number, (kind, detail) in enumerate(script):
        if kind == "submit":
            client, first_id = number % 2, number // 2 * 3
            engine.submit(client, first_id, detail)
            drafted |= {(client, first_id)} if detail.draft else set()
            pending = [] if detail.sampling.prompt_logprobs is None else [detail]
            for sample in range(detail.num_samples):
                owed[client, first_id + sample] = expected_output(detail, sample, 32)
                unscored[client, first_id + sample] = pending
        elif kind == "cancel" and owed:
            client, each = list(owed)[detail % len(owed)]
            engine.cancel(client, [each])
            owed[client, each] = []
        for _ in range(detail if kind == "step" else 0):
            advance()
    for _ in range(5000):
        if not scheduler.idle or (host and scheduler.stats.used_blocks):  # A load may be left.
            advance()
    stats = scheduler.stats
    assert scheduler.idle and not any(owed.values())
    assert (stats.used_blocks, stats.running, stats.waiting, stats.paused) == (0, 0, 0, 0)
    assert policy["may_preempt"] or not stats.preemptions


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        events | st.tuples(st.sampled_from(["arrive", "fail"]), st.integers(0, 100)),
        min_size=10,
        max_size=50,
    ),
    st.integers(8, 24),
    st.integers(1, 3),
    st.fixed_dictionaries({"reuse_prefixes": st.booleans(), "may_preempt": st.booleans()}),
    st.just(PLAIN) | mixed_groups,
)
def test_a_late_fetch_harms_nobody(script, num_blocks, depth, policy, kinds):
    """Steps run only when they are waited for, and fetches write at any time after they are due."""
    limits = info(max_seq_len=32, max_batch_size=4, max_num_tokens=12, num_blocks=num_blocks)
    limits, groups = with_room(limits, kinds)
    scheduler, device = Scheduler(limits, COST, groups, **policy), Device(limits, groups)
    lazy = SimpleNamespace(depth=depth, launch=lambda step, _: partial(device.run, step))
    engine, owed, prompts, returned = Engine(limits, scheduler, lazy), {}, {}, []

    def advance():
        by_client = engine.advance()
        for outputs in (by_client or {}).values():
            for each, token in zip(outputs.ids, outputs.token_ids, strict=True):
                assert token == owed[each].pop(0)
        return by_client is not None

    def end_fetch(index, works):
        fetch = engine.due_fetches.pop(index % len(engine.due_fetches))
        returned.append(fetch.ticket.lease)
        prefix, leased = prompts[fetch.ticket.lease][:-1], []
        for group, window in enumerate(groups.windows):
            for index in range(groups.first_block(window, len(prefix)), -(-len(prefix) // BLOCK)):
                ends = range(index * BLOCK + 1, (index + 1) * BLOCK + 1)
                leased.append(dict(enumerate((group, prefix[:end]) for end in ends)))
        leased += [{part: [prefix]} for part in range(groups.snapshot_blocks)]
        for at in fetch.missing:
            device.cache[fetch.blocks[at]] = leased[at] if works else {}
        scheduler.finish_fetch(fetch, 0.0 if works else None)

    for number, (kind, detail) in enumerate(script):
        if kind == "submit":
            prompts[lease := bytes([number])] = detail.prompt
            scheduler.submit(0, 3 * number, replace(detail, ticket=Ticket("", 0, lease, 0)))
            for sample in range(detail.num_samples):
                owed[3 * number + sample] = expected_output(detail, sample, 32)
        elif kind == "cancel" and owed:
            scheduler.cancel(0, [each := list(owed)[detail % len(owed)]])
            owed[each] = []
        elif kind in ("arrive", "fail") and engine.due_fetches:
            end_fetch(detail, works=kind == "arrive")
        for _ in range(detail if kind == "step" else 0):
            advance()
    while (busy := advance()) or engine.due_fetches:
        if not busy:
            end_fetch(0, works=True)
    assert scheduler.idle and not any(owed.values()) and not scheduler.stats.used_blocks
    assert sorted(returned) == sorted(prompts)  # Each lease was claimed or given back, once.


def drain(scheduler, device):
    rows = []
    while planned := scheduler.schedule():
        rows.append(int(planned.step.spans.counts.sum()))
        scheduler.retire(planned, device.run(planned.step))
    return rows


def test_a_full_cache_preempts_and_resumes():
    limits = info(max_seq_len=32, max_batch_size=4, max_num_tokens=32, num_blocks=10)
    scheduler = Scheduler(limits, COST, groups_of(limits))
    scheduler.submit(0, 0, GenerateRequest([1, 2], Sampling(max_tokens=30, seed=0), 3))
    drain(scheduler, Device(limits))
    assert scheduler.stats.preemptions > 0 and scheduler.stats.generated_tokens == 90


def finishing_order(scheduler, device):
    order = []
    while planned := scheduler.schedule():
        for outputs in scheduler.retire(planned, device.run(planned.step)).values():
            order += outputs.finished
    return order


def test_the_line_goes_by_priority_and_then_arrival():
    limits = info(max_seq_len=32, max_batch_size=1, max_num_tokens=32, num_blocks=10)
    scheduler = Scheduler(limits, COST, groups_of(limits))
    for each, priority in enumerate([0, 5, -1, 0, -1, -7]):
        scheduler.submit(0, each, GenerateRequest([1], Sampling(max_tokens=2), priority=priority))
    scheduler.cancel(0, [5])
    assert finishing_order(scheduler, Device(limits)) == [2, 4, 0, 3, 1]


def test_the_lowest_priority_is_preempted_though_it_is_the_oldest():
    limits = info(max_seq_len=32, max_batch_size=4, max_num_tokens=32, num_blocks=10)
    scheduler, device = Scheduler(limits, COST, groups_of(limits)), Device(limits)
    scheduler.submit(0, 0, GenerateRequest([1], Sampling(max_tokens=30), priority=1))
    scheduler.retire(planned := scheduler.schedule(), device.run(planned.step))
    scheduler.submit(0, 1, GenerateRequest([2], Sampling(max_tokens=30)))
    assert finishing_order(scheduler, device) == [1, 0] and scheduler.stats.preemptions


def test_a_conversation_reuses_its_own_output():
    limits = info(max_seq_len=64, max_batch_size=4, max_num_tokens=32, num_blocks=20)
    scheduler, device = Scheduler(limits, COST, groups_of(limits)), Device(limits)
    first = GenerateRequest([1, 2, 3], Sampling(max_tokens=14, seed=0))
    scheduler.submit(0, 0, first)
    drain(scheduler, device)
    prompt = [*first.prompt, *expected_output(first, 0, 64), 0, 0]
    scheduler.submit(0, 1, GenerateRequest(prompt, Sampling(max_tokens=1)))
    assert drain(scheduler, device) == [3]


@pytest.mark.parametrize("kinds", [PLAIN, ((None, 6), 0), ((None,), 2)])
def test_evicted_blocks_return_from_the_host_while_a_stream_goes_on(kinds):
    sizes = {"num_blocks": 60, "num_host_blocks": 400, "max_seq_len": 128}
    limits = info(max_batch_size=2, max_num_tokens=64, **sizes)
    groups = groups_of(limits, *kinds)
    scheduler, device = Scheduler(limits, SLOW_BUS, groups), Device(limits, groups)
    for number in range(5):
        scheduler.submit(0, number, GenerateRequest([number] * 81, Sampling(max_tokens=2)))
        drain(scheduler, device)
    scheduler.submit(0, 5, GenerateRequest([1], Sampling(max_tokens=30)))
    scheduler.retire(planned := scheduler.schedule(), device.run(planned.step))
    scheduler.submit(0, 6, GenerateRequest([0] * 80 + [1, 2], Sampling(max_tokens=1)))
    rows = drain(scheduler, device)
    assert sorted(rows[:29]) == [1] * 28 + [3] and rows.index(3) > 5
    assert scheduler.stats.loaded_tokens == scheduler.stats.cached_tokens == 80

    scheduler.cache.clear()
    scheduler.submit(0, 7, GenerateRequest([1] * 50, Sampling(max_tokens=1)))
    assert sum(drain(scheduler, device)) == 50


def test_a_window_holds_only_its_own_blocks():
    limits = info(max_seq_len=400, max_batch_size=4, max_num_tokens=16, num_blocks=20)
    groups = groups_of(limits, (8,))
    scheduler, device = Scheduler(limits, COST, groups), Device(limits, groups)
    scheduler.submit(0, 0, GenerateRequest([1, 2] * 100, Sampling(max_tokens=150, seed=0), 3))
    drain(scheduler, device)
    assert (scheduler.stats.preemptions, scheduler.stats.generated_tokens) == (0, 450)


def test_states_are_saved_near_the_ends_and_where_prompts_part():
    limits = info(max_seq_len=99, max_batch_size=4, max_num_tokens=64, num_blocks=99)
    groups = groups_of(limits, snapshot_blocks=2)
    scheduler, device = Scheduler(limits, COST, groups), Device(limits, groups)

    def rows(prompt, max_tokens=1):
        scheduler.submit(0, 0, GenerateRequest(prompt, Sampling(max_tokens=max_tokens, seed=0)))
        return [each for each in drain(scheduler, device) if each]

    first = GenerateRequest([1] * 17 + [2] * 14, Sampling(max_tokens=12, seed=0))
    assert rows(first.prompt, 12) == [28, 3] + [1] * 11
    assert rows(first.prompt) == [3]
    assert rows([*first.prompt, *expected_output(first, 0, 99), 0]) == [2]
    assert rows([1] * 17 + [3] * 3) == [16, 4]
    assert rows([1] * 17 + [4] * 3) == [4]


def test_a_scored_prompt_takes_short_chunks_only_beside_streams():
    limits = info(max_seq_len=200, max_batch_size=4, max_num_tokens=128, num_blocks=200)
    scheduler, device = Scheduler(limits, COST, groups_of(limits)), Device(limits)
    scored = GenerateRequest([1] * 100, Sampling(max_tokens=1, prompt_logprobs=20))
    scheduler.submit(0, 0, scored)
    assert drain(scheduler, device) == [100]
    scheduler.submit(0, 1, GenerateRequest([2], Sampling(max_tokens=6, seed=0)))
    scheduler.retire(planned := scheduler.schedule(), device.run(planned.step))
    scheduler.submit(0, 2, scored)
    assert drain(scheduler, device) == [33, 33, 33, 5, 1]


def test_the_budget_is_time():
    def rows(streams=32, context=0, backlog=4000, position=0):
        return streams + COST.prompt_rows(streams, context, backlog, position)

    assert rows(streams=0) == 4000
    assert rows() == 512  # Two decode steps of 6 ms hold 600 rows, and a graph of 512 is full.
    assert rows(position=20000) == 256
    assert rows(backlog=70000) == 1024
    assert rows(position=10**7) == 32 + 32


def test_each_stream_costs_the_reading_of_its_states():
    cost = dataclasses.replace(COST, state_s=2e-5, sizes=())
    assert cost.decode_s(200, 0) == pytest.approx(0.010)
    assert cost.prompt_rows(200, 0, 4000, 0) == pytest.approx(600, abs=1)  # 20 ms, less 4 and 4.


def test_steps_grow_with_the_queue_up_to_a_limit():
    def rows(waiting, **cost):
        budget = dataclasses.replace(COST, sizes=range(256, 8193, 256), **cost)
        return 32 + budget.prompt_rows(32, 0, 500 * waiting, 0, waiting)

    assert [rows(waiting) for waiting in (1, 2, 4, 8, 60)] == [512, 512, 1024, 2048, 2048]
    assert rows(60, row_s=1e-6) == 4096


def test_a_backlog_grows_steps_beside_few_streams_and_further_in_a_mixture():
    cost = dataclasses.replace(COST, sizes=range(256, 8193, 256), efficient_rows=512)
    assert [cost.prompt_rows(n, 0, 4000, 0) + n for n in (1, 8, 32)] == [2048, 1024, 512]
    mixture = dataclasses.replace(cost, experts_s=0.02, active_share=1 / 16, efficient_rows=1000)
    assert mixture.prompt_rows(1, 0, 30000, 0) + 1 == 6666  # The experts take 15% of 133 ms.


def test_many_streams_leave_room_for_prompts():
    cost = dataclasses.replace(COST, sizes=range(256, 8193, 256), efficient_rows=512)
    assert [cost.prompt_rows(n, 0, 700, 0) + n for n in (64, 96)] == [512, 768]


def test_a_crowd_is_admitted_at_once_only_to_a_large_batch():
    cost = dataclasses.replace(COST, efficient_rows=512)
    assert cost.prompt_rows(200, 0, 8000, 0, waiting=60) == 4096 - 200
    assert cost.prompt_rows(200, 0, 8000, 0, waiting=10) == 1024 - 200  # The largest of `sizes`.
    assert cost.prompt_rows(20, 0, 8000, 0, waiting=60) == 1024 - 20


def first_tokens(scheduler, device, after_each=lambda step: None):
    """By id, the step that gave it."""
    steps = {}
    for step in range(1, 200):
        if planned := scheduler.schedule():
            for outputs in scheduler.retire(planned, device.run(planned.step)).values():
                steps = dict.fromkeys(outputs.ids, step) | steps
        after_each(step)
    return steps


def roomy(windows=(None,), **limits):
    sizes = {"max_seq_len": 400, "max_batch_size": 8, "max_num_tokens": 16, "num_blocks": 999}
    groups = groups_of(limits := info(**sizes | limits), windows)
    scheduler = Scheduler(limits, COST, groups)

    def submit(each, prompt, **options):
        scheduler.submit(0, each, GenerateRequest(prompt, Sampling(max_tokens=1), **options))

    return scheduler, submit, partial(first_tokens, scheduler, Device(limits, groups))


@pytest.mark.parametrize("windows", [(None,), (None, 8)])
@pytest.mark.parametrize(("length", "priority", "steps"), [(8, 0, 1), (8, 1, 38), (160, -1, 10)])
def test_a_short_or_urgent_prompt_overtakes_long_ones(windows, length, priority, steps):
    _, submit, run = roomy(windows)
    submit(0, [0] * 320)
    submit(1, [1] * 320)
    firsts = run(lambda step: step == 3 and submit(2, [2] * length, priority=priority))
    assert firsts[2] == 3 + steps


def test_a_long_prompt_gets_half_of_the_rows_among_endless_short_ones():
    _, submit, run = roomy()
    submit(0, [0] * 320)
    firsts = run(lambda step: [submit(3 * step + n, [9 + 3 * step + n] * 8) for n in range(3)])
    assert 38 <= firsts[0] <= 40


def test_a_prompt_is_short_if_the_cache_has_most_of_it():
    _, submit, run = roomy()
    submit(0, [0] * 320)
    run()
    submit(1, [1] * 320)
    submit(2, [0] * 320 + [2])
    assert run()[2] == 1


def test_overtaking_computes_no_shared_prefix_twice():
    scheduler, submit, run = roomy()
    submit(0, [0] * 320)
    firsts = run(lambda step: step == 1 and submit(1, [0] * 80 + [1]))
    assert (firsts[1], scheduler.stats.prompt_tokens) == (6, 321)


@pytest.mark.parametrize("limits", [{"max_batch_size": 1}, {"num_blocks": 81}])
def test_nobody_takes_the_room_that_the_first_in_line_needs(limits):
    _, submit, run = roomy(**limits)
    submit(0, [0] * 320)
    submit(1, [1] * 8)
    assert run()[1] > 1


@pytest.mark.parametrize(
    ("least_s", "requests", "waits"), [(0.006, 1, True), (0.001, 1, False), (0.006, 2, False)]
)
def test_a_step_is_planned_late_if_the_last_is_long_and_a_slot_is_free(least_s, requests, waits):
    limits = info(max_seq_len=32, max_batch_size=2, max_num_tokens=8, num_blocks=64)
    device, calls = Device(limits), []
    runner = SimpleNamespace(
        depth=2,
        launch=lambda step, _: partial(device.run, step),
        await_near_end=lambda: calls.append("waited"),
    )
    cost = dataclasses.replace(COST, least_s=least_s)
    engine = Engine(limits, Scheduler(limits, cost, device.groups), runner)
    for index in range(requests):
        engine.submit(0, index, GenerateRequest([index], Sampling(max_tokens=5)))
    while engine.advance() is not None:
        engine.await_next_step()
    assert len(calls) == 4 * waits  # In each step of decoding.


def test_each_stage_of_a_pipeline_has_a_step_with_its_share_of_the_streams():
    limits = info(max_seq_len=32, max_batch_size=6, max_num_tokens=8, num_blocks=64, num_stages=3)
    device, under_way, seen = Device(limits), [], []

    def launch(step, _):
        under_way.append(step)
        seen.append([len(each.spans.slots) for each in under_way])
        return lambda: device.run(under_way.pop(0))

    scheduler = Scheduler(limits, COST, device.groups)
    engine = Engine(limits, scheduler, SimpleNamespace(depth=3, launch=launch))
    for index in range(6):
        engine.submit(0, index, GenerateRequest([index % 5] * (1 + index // 5), Sampling()))
    while engine.advance() is not None:
        pass
    assert seen[3:80] == [[2, 2, 2]] * 77
