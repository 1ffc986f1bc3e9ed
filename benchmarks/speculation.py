#!/usr/bin/env python3
"""What speculation gains on an edit, and costs on noise and on a story.

Usage: speculation.py [MODEL] [--drafter MODEL] [--dummy] [--rounds N]
Without a drafter, drafts are looked up. With --dummy, only the noise is timed.
The two engines take turns, and each figure is a median.
"""

import argparse
import statistics
import time

import despina

TEXT = """The library opens at nine on weekdays and at ten on Saturdays. Members may borow up to \
twelve books at a time, for three weeks. A book that nobody has reserved can be renewed twice, at \
the desk or by telephone. The reading room on the second floor is kept quiet, and has lamps and \
sockets at every table. Children under eight must come with an adult. Lost cards are replaced free \
of charge, but we ask for some proof of your adress."""
EDIT = [{"role": "user", "content": f"Fix the spelling mistakes in this text:\n\n{TEXT}"}]
STORY = [{"role": "user", "content": "Tell me a long story about a lighthouse."}]
# Among few, equally likely tokens a lookup always finds a match, and is nearly always wrong.
NOISE = {"logit_bias": dict.fromkeys(range(1000, 1030), 1e6), "temperature": 1e3, "seed": 0}


def compare(name, engines, rounds, ask):
    seconds, outputs = [[], []], set()
    for turn in range(2 * rounds):
        which = (turn + turn // 2) % 2
        began = time.perf_counter()
        (result,) = ask(engines[which])
        seconds[which].append(time.perf_counter() - began)
        outputs.add(tuple(result.token_ids))
    ratio = statistics.median(plain / fast for plain, fast in zip(*seconds, strict=True))
    plain, fast = map(statistics.median, seconds)
    print(
        f"{name}: {len(result.token_ids)} tokens, {plain:.3f} s without and {fast:.3f} s with, "
        f"{ratio:.3f} times as fast; {len(outputs)} distinct outputs"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--drafter")
    parser.add_argument("--dummy", action="store_true")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    settings = {"kv_cache_tokens": 4096, "max_seq_len": 4096, "show_progress": False}
    settings["load_format"] = "dummy" if args.dummy else "auto"
    config = {"model": args.drafter} if args.drafter else {"method": "ngram"}
    engines = [despina.LLM(args.model, speculative_config=x, **settings) for x in (None, config)]
    noise = NOISE | {"prompt": list(range(1000, 1030)) * 2, "max_tokens": 400}
    compare("Noise", engines, args.rounds, lambda llm: llm.generate(**noise))
    if not args.dummy:
        compare("Edit", engines, args.rounds, lambda llm: llm.chat(EDIT, temperature=0))
        sampled = {"temperature": 0.7, "seed": 0, "max_tokens": 300}
        compare("Story", engines, args.rounds, lambda llm: llm.chat(STORY, **sampled))


if __name__ == "__main__":
    main()
