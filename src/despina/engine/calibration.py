"""Warming an engine up, and timing it for the scheduler's cost model."""

import time
from collections.abc import Sequence

from msgspec.structs import replace

from despina.engine.cache.groups import CacheGroups
from despina.engine.engine import Engine, Launcher
from despina.engine.schedule.pacing import StepCost, further_experts
from despina.engine.schedule.scheduler import Scheduler
from despina.models.specs import ModelSpec
from despina.models.specs.experts import mixtures_of
from despina.protocol.generation import EngineInfo, GenerateRequest, Sampling

UNPACED = StepCost(least_s=1, row_s=1e-6, pair_s=0, context_s=0)  # Rows seem free, so steps fill.

_DECODE_STEPS, _DRAFTING_STEPS = 4, 16
_GPU_ROW_MULTIPLE = 256  # GEMMs cost least for each row at multiples of this.
_SHORTER = 8  # A mixture is also timed on a prompt that is so many times shorter.
_MOST_EXPERTS_SHARE = 0.75  # Of the longer one's time.
_MOST_CATCH_UP_SHARE = 0.5  # That of a draft model that is as large as its target.
_FP8_SPEED_UP = 1.6  # Of the projections alone.
_ATTENTION_EFFICIENCY = 0.6  # Its FLOP/s, as a share of those of the projections.


def calibrate(
    info: EngineInfo,
    groups: CacheGroups,
    runner: Launcher,
    spec: ModelSpec,
    drafter: ModelSpec | None,
    context_share: float,
    state_share: float,
    sizes: Sequence[int],
    unpacks: bool,
) -> StepCost:
    """`sizes` are the row counts of the graphs, if there are any.

    `context_share` is the size of one token's KV, as a share of the weights', and `state_share`
    that of a sequence's states. `unpacks` says that a large step first unpacks the weights, which
    takes as long as 300 rows do.
    """

    plain = replace(info, speculation=None)

    def seconds(
        prompt_len: int, sampling: Sampling, num_samples: int = 1, info: EngineInfo = plain
    ) -> float:
        """For a prompt, or else for each step."""
        engine = Engine(info, Scheduler(info, UNPACED, groups), runner)
        prompt = [token % info.vocab_size for token in range(min(prompt_len, info.max_seq_len - 1))]
        engine.submit(0, 0, GenerateRequest(prompt, sampling, num_samples))
        began = time.perf_counter()
        while engine.advance() is not None:
            pass
        steps = engine.scheduler.stats.steps if prompt_len == 1 else 1
        return (time.perf_counter() - began) / steps

    def best_s(prompt_len: int, steps: int, info: EngineInfo = plain) -> float:
        return min(seconds(prompt_len, Sampling(max_tokens=steps), 1, info) for _ in range(2))

    # Touch every feature once, so that no request waits for code to be loaded.
    seconds(3, Sampling(max_tokens=2, logprobs=1, prompt_logprobs=1, logit_bias={0: 1}), 2)
    mixture = next(mixtures_of(spec), None)
    rows = 32 if info.kernels != "cuda" else 2048 if mixture else 1024
    rows = min(rows, info.max_num_tokens, info.max_seq_len - 1)
    steps = _DRAFTING_STEPS if drafter else _DECODE_STEPS  # Both timings spread a start alike.
    least_s = best_s(1, steps)
    prompt_s, experts_s, active_share = best_s(rows, 1), 0.0, 1.0
    if mixture and rows >= _SHORTER:
        active_share, few = mixture.top_k / mixture.num_experts, rows // _SHORTER
        experts_s = _experts_s(active_share, few, best_s(few, 1), rows, prompt_s)
    row_s = (prompt_s - experts_s * further_experts(active_share, rows)) / rows
    drafter_share = catch_up_share = 0.0
    if info.speculation and drafter:
        fixed = replace(info, speculation=info.speculation._replace(max_drafts=2, adaptive=False))
        drafter_s = (best_s(1, steps, fixed) - least_s) / 2 - row_s
        # Another program on the device can hide the difference, but a pass must read its weights.
        head = drafter.vocab_size * drafter.hidden_size
        read = head + sum(each.num_active for each in drafter.blocks)
        drafter_share = max(drafter_s / least_s, read / spec.num_active)
        if info.speculation.method == "draft_model":  # Catching up takes a pass without the head.
            catch_up_share = min(drafter_share * (1 - head / read), _MOST_CATCH_UP_SHARE)
    attention_share = sum(each.attention_width for each in spec.blocks) / spec.num_active
    if info.quantization == "fp8" and info.kernels == "cuda":
        attention_share *= _FP8_SPEED_UP
    efficient_rows = max(_GPU_ROW_MULTIPLE * (8 if unpacks else 2), int(experts_s / row_s))
    return StepCost(
        least_s=least_s,
        row_s=row_s,
        pair_s=row_s * attention_share / _ATTENTION_EFFICIENCY,
        context_s=(least_s + experts_s) * context_share,
        state_s=(least_s + experts_s) * state_share,
        efficient_rows=efficient_rows if sizes else 0,
        sizes=[size for size in sizes if size < _GPU_ROW_MULTIPLE or size % _GPU_ROW_MULTIPLE == 0],
        drafter_share=drafter_share,
        catch_up_share=catch_up_share,
        scored_rows=512 if info.kernels == "cuda" else 32,
        experts_s=experts_s,
        active_share=active_share,
    )


def warm_up(engine: Engine) -> None:
    """For a model that pools, or takes speech."""
    if speech := engine.info.speech:
        window = speech.window(b"silence", bytes(speech.num_mel_bins * speech.num_frames * 4))
        prompt = [0] * (speech.num_tokens + 2)
        requests = [GenerateRequest(prompt, Sampling(max_tokens=2, logprobs=0), media=window)]
    else:
        lengths = 1, min(32, engine.info.max_seq_len)
        requests = [GenerateRequest([0] * n, Sampling(max_tokens=1), pools=True) for n in lengths]
    for number, request in enumerate(requests):
        engine.submit(0, number, request)
        while engine.advance() is not None:
            pass


def _experts_s(active_share: float, few: int, few_s: float, many: int, many_s: float) -> float:
    """From two prompts, each of which took rows * row_s + further_experts(rows) * experts_s."""
    if active_share == 1:
        return 0.0
    read_by_few, read_by_many = (further_experts(active_share, rows) for rows in (few, many))
    divisor = read_by_few * many - read_by_many * few
    experts_s = (few_s * many - many_s * few) / divisor if divisor > 0 else 0.0
    return min(max(experts_s, 0.0), _MOST_EXPERTS_SHARE * many_s)  # The timings may be noisy.
