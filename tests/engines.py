"""Driving an engine in the test's own process."""

from collections import defaultdict
from dataclasses import dataclass, field

from despina.engine.startup import Startup
from despina.models.group import Group
from despina.protocol.settings import EngineSettings


@dataclass
class Output:
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list | None = None
    finish_reason: str | None = None


def engine_for(folder, device="cpu", group=None, **settings):
    startup = Startup(folder, EngineSettings(device=device, **settings))
    return startup.engine(startup.runner(group or Group()))


def run(engine, requests, submitted=0, matcher=None):
    """Submit all at once, and give each sample's output, in order."""
    outputs, first_id = defaultdict(Output), submitted
    for request in requests:
        engine.submit(0, first_id, request, matcher)
        first_id += request.num_samples
    while (by_client := engine.advance()) is not None:
        for output in by_client.values():
            for each, token_id in zip(output.ids, output.token_ids, strict=True):
                outputs[each].token_ids.append(token_id)
            for each, logprobs in output.logprobs.items():
                outputs[each].logprobs += logprobs
            for each, logprobs in output.prompt_logprobs.items():
                outputs[each].prompt_logprobs = logprobs
            for each, reason in output.finished.items():
                outputs[each].finish_reason = reason
    assert engine.scheduler.stats.used_blocks == 0
    return [outputs[each] for each in range(first_id)]
