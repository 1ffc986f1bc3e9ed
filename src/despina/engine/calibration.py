"""Warming an engine up, and timing it for the scheduler's cost model."""

import math
import time
from collections.abc import Sequence

from despina.engine.cache.groups import CacheGroups
from despina.engine.engine import Engine, Launcher
from despina.engine.schedule.pacing import StepCost
from despina.engine.schedule.scheduler import Scheduler
from despina.models.specs import ModelSpec
from despina.protocol.generation import EngineInfo, GenerateRequest, Sampling

_DECODE_STEPS = 4
_GPU_ROW_MULTIPLE = 256  # GEMMs cost least for each row at multiples of this.
_HOST_S = 0.0005  # To read a step and plan the next.
_FP8_SPEED_UP = 1.6  # Of the projections alone.
_ATTENTION_EFFICIENCY = 0.6  # Its FLOP/s, as a share of those of the projections.


def calibrate(
    info: EngineInfo,
    groups: CacheGroups,
    runner: Launcher,
    spec: ModelSpec,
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

    def seconds(prompt_len: int, sampling: Sampling, num_samples: int = 1) -> float:
        scheduler = Scheduler(info, StepCost(least_s=1, row_s=1, pair_s=0, context_s=0), groups)
        engine = Engine(info, scheduler, runner)
        prompt = [token % info.vocab_size for token in range(min(prompt_len, info.max_seq_len - 1))]
        engine.submit(0, 0, GenerateRequest(prompt, sampling, num_samples))
        began = time.perf_counter()
        while engine.advance() is not None:
            pass
        return time.perf_counter() - began

    # Touch every feature once, so that no request waits for code to be loaded.
    seconds(3, Sampling(max_tokens=2, logprobs=1, prompt_logprobs=1, logit_bias={0: 1}), 2)
    rows = min(32 if info.kernels != "cuda" else 1024, info.max_num_tokens, info.max_seq_len - 1)
    least_s = row_s = math.inf
    for _ in range(2):
        least_s = min(least_s, seconds(1, Sampling(max_tokens=_DECODE_STEPS)) / _DECODE_STEPS)
        row_s = min(row_s, seconds(rows, Sampling(max_tokens=1)) / rows)
    attention_share = sum(each.attention_width for each in spec.blocks) / spec.num_active
    if info.quantization == "fp8" and info.kernels == "cuda":
        attention_share *= _FP8_SPEED_UP
    efficient_rows = _GPU_ROW_MULTIPLE * (8 if unpacks else 2)
    return StepCost(
        least_s=least_s,
        row_s=row_s,
        pair_s=row_s * attention_share / _ATTENTION_EFFICIENCY,
        context_s=least_s * context_share,
        state_s=least_s * state_share,
        efficient_rows=efficient_rows if sizes else 0,
        sizes=[size for size in sizes if size < _GPU_ROW_MULTIPLE or size % _GPU_ROW_MULTIPLE == 0],
        pause_s=_HOST_S if runner.depth > 1 else 0.0,
    )
