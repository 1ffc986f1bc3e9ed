"""A small random Whisper on each backend, against `transformers`."""

import numpy as np
import pytest
import torch
import transformers
from engines import engine_for, run
from families import KERNELS, TOLERANCES, on

from despina.engine import devices
from despina.kernels import cpu
from despina.protocol.generation import GenerateRequest, Sampling

EOS, START, ENGLISH, TRANSCRIBE, UNTIMED = range(60, 65)
TOKENS = {
    "decoder_start_token_id": START,
    "eos_token_id": EOS,
    "no_timestamps_token_id": UNTIMED,
    "lang_to_id": {"<|en|>": ENGLISH},
    "task_to_id": {"transcribe": TRANSCRIBE},
    "suppress_tokens": [1, 2, START, EOS],
    "begin_suppress_tokens": [3, 4],
    "max_initial_timestamp_index": 2,
}


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    torch.manual_seed(0)
    halves = {"layers": 2, "attention_heads": 2, "ffn_dim": 48}
    config = transformers.WhisperConfig(
        **{f"{half}_{name}": x for half in ("encoder", "decoder") for name, x in halves.items()},
        **{"vocab_size": 72, "d_model": 32, "num_mel_bins": 8, "init_std": 0.2, "pad_token_id": 0},
        **{"max_source_positions": 70, "max_target_positions": 48},
    )
    model = transformers.WhisperForConditionalGeneration(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if "norm" in name or name.endswith("bias"):
            parameter.add_(torch.randn_like(parameter) * 0.2)
    model.generation_config = transformers.GenerationConfig(**TOKENS)
    model.save_pretrained(folder := tmp_path_factory.mktemp("whisper"))
    return model, folder


def allowed(model, prompt, output, logits):
    """By `transformers`' rules."""
    rules = [
        transformers.SuppressTokensLogitsProcessor(TOKENS["suppress_tokens"]),
        transformers.SuppressTokensAtBeginLogitsProcessor([3, 4], len(prompt)),
        transformers.WhisperTimeStampLogitsProcessor(model.generation_config, len(prompt)),
    ]
    rules = transformers.LogitsProcessorList(rules[: 2 if prompt[-1] == UNTIMED else 3])
    return rules(torch.tensor([prompt + output]), logits[None])[0]


def check(model, engine, tolerance, length):
    speech, start = engine.info.speech, [START, ENGLISH, TRANSCRIBE]
    sounds = np.random.default_rng(0).normal(size=(3, 8, 140)).astype(np.float32)
    asked = [(0, start), (1, [*range(5, 25), *start]), (2, [*start, UNTIMED]), (0, [9, *start])]
    requests = [
        GenerateRequest(
            [0] * speech.num_tokens + prompt,
            Sampling(max_tokens=length, temperature=0, logprobs=5),
            media=speech.window(bytes([sound]), sounds[sound].tobytes()),
        )
        for sound, prompt in asked
    ]
    for (sound, prompt), output in zip(asked, run(engine, requests), strict=True):
        ids = torch.tensor([prompt + output.token_ids])
        logits = model(torch.from_numpy(sounds[[sound]]), decoder_input_ids=ids).logits[0]
        for at, logprob in enumerate(output.logprobs):
            row, (tokens, values) = logits[len(prompt) - 1 + at], zip(*logprob.top, strict=True)
            assert values == pytest.approx(row.log_softmax(0)[[*tokens]].tolist(), abs=tolerance)
            row = allowed(model, prompt, output.token_ids[:at], row)
            assert row[output.token_ids[at]] >= row.max() - 2 * tolerance
        assert len(output.logprobs) == length


@pytest.mark.parametrize("kernels", KERNELS)
def test_logprobs_and_timestamps_in_chunks_and_in_a_batch(whisper, kernels, monkeypatch):
    if kernels == "reference":
        monkeypatch.setattr(cpu, "unavailable_reason", lambda: "a test says so")
    model, folder = whisper
    engine = engine_for(folder, max_num_tokens=50, max_batch_size=3, **on(kernels))
    check(model, engine, TOLERANCES[kernels], 20)
    assert engine.scheduler.stats.cached_tokens == engine.info.speech.num_tokens


@pytest.mark.skipif(torch.cuda.is_available(), reason="the test above runs them")
def test_the_gpus_kernels_in_the_interpreter(whisper, monkeypatch):
    from kernel_cases import cuda_backend

    monkeypatch.setattr(devices, "cpu_backend", lambda *_: cuda_backend())
    model, folder = whisper
    engine = engine_for(folder, dtype="float16", max_num_tokens=200, max_batch_size=4)
    check(model, engine, TOLERANCES["cuda"], 2)
