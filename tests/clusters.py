"""Cluster files for tests, and the requests that every cluster must answer as one engine does."""

import yaml
from clients import openai_client

SMALL_PROMPT = list(range(3, 153))


def cluster_file(folder, model, context=None, generation=None, **top):
    sections = {"context_servers": context or {}, "generation_servers": generation or {}}
    path = folder / "cluster.yaml"
    path.write_text(yaml.safe_dump(({"model": str(model)} if model else {}) | sections | top))
    return path


def tp(size, **more):
    return {"tensor_parallel_size": size} | more


def complete(server, prompt, max_tokens=6, **options):
    """For each choice its text and finish reason, and then the usage."""
    client, extra = openai_client(server), {"temperature": 0} | options
    stream = extra.pop("stream", False)
    reply = client.completions.create(
        model="any",
        prompt=prompt,
        max_tokens=max_tokens,
        stream=stream,
        extra_body=extra | ({"stream_options": {}} if stream else {}),
    )
    choices = {}
    for chunk in reply if stream else [reply]:
        for each in chunk.choices:
            before = choices.get(each.index, ("", None))[0]
            choices[each.index] = before + each.text, each.finish_reason
    return [choices[index] for index in sorted(choices)], chunk.usage.model_dump(
        exclude={"prompt_tokens_details"}
    )


def cases(short, long):
    """Each is a prompt, its options, and how many sequences it makes."""
    sampled = {"temperature": 0.9, "seed": 7}
    return [
        (short, {}, 1),
        (long, {"stream": True}, 1),
        (long[: len(long) // 2] + short, sampled, 1),
        (long[len(long) // 3 :], sampled | {"n": 3, "stream": True}, 3),
        ([short * 2, long[::-1]], {}, 2),
    ]


def assert_same_as_single(server, single, short, long, decoders=1):
    def decode_side(counter):
        names = [f"generation-{index}" for index in range(decoders)]
        return [server.metric(f"despina_worker_{counter}_total", worker=name) for name in names]

    for prompt, options, sequences in cases(short, long):
        before = sum(decode_side("prompt_tokens"))
        assert complete(server, prompt, **options) == complete(single, prompt, **options)
        assert sum(decode_side("prompt_tokens")) - before <= sequences
    assert all(decode_side("handoffs")) and not server.metric("despina_handoff_failures_total")
    server.wait_until_idle()
