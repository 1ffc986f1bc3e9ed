"""KV events tell a router just what the prefix cache holds."""

import json
import random

import msgspec
import numpy as np
import pytest
import zmq
from servers import running_server, web

from despina.engine.cache.events import BlockRemoved, BlockStored
from despina.engine.cache.groups import CacheGroups
from despina.engine.cache.keys import BlockKeys
from despina.engine.cache.manager import Allocation, CacheManager
from despina.engine.rank.publisher import open_publisher
from despina.errors import StartupError
from despina.protocol.attachments import Adapter
from despina.protocol.generation import Ticket

BLOCK = 4
SALTS = {b"": None, b"digest": "french", b"a tenant's": "private"}


def apply(index, events):
    """As a router does. The index gives each block's adapter and its whole prefix."""
    for event in events:
        if isinstance(event, BlockRemoved):
            for each in event.block_hashes:
                del index[each]
            continue
        assert len(event.token_ids) == BLOCK * len(event.block_hashes)
        prefix = index[event.parent_block_hash] if event.parent_block_hash else (event.lora_name,)
        for at, each in enumerate(event.block_hashes, 1):
            assert each not in index
            index[each] = (*prefix, *event.token_ids[: at * BLOCK])


@pytest.mark.parametrize("windows", [(None,), (6, None)])
def test_a_router_predicts_each_hit(windows):
    chance, index, seen = random.Random(0), {}, set()
    cache = CacheManager(24 * len(windows), CacheGroups(BLOCK, 64, windows))
    log = cache.log_events()
    log.note_attachment(Adapter(b"digest", name="french"))
    for _ in range(400):
        salt = chance.choice([*SALTS])
        prompt = [1] * chance.randrange(14) + chance.choices([0, 1], k=chance.randrange(2, 9))
        tokens, allocation = np.array(prompt, np.int32), Allocation(BlockKeys(BLOCK, salt))
        cache.begin_step()
        hit = cache.find(allocation, tokens[:-1])
        ends = range(BLOCK, len(prompt), BLOCK)
        known = [end for end in ends if (SALTS[salt], *prompt[:end]) in index.values()]
        assert max(known, default=0) == (0 if SALTS[salt] == "private" else hit.num_matched)
        if chance.random() < 0.3:
            fetch = cache.begin_fetch(Ticket("", 0, b"", 0), allocation.keys, tokens[:-1])
            cache.end_fetch(fetch, arrived=chance.random() < 0.8)
        else:
            cache.allocate(allocation, 0, hit, len(prompt), hands_off=False)
            cache.prefill(allocation, tokens, hit.num_tokens, len(prompt))
            cache.release(allocation)
        apply(index, events := log.take())
        seen |= set(map(type, events))
    assert seen == {BlockStored, BlockRemoved}


def test_a_server_publishes_and_replays_in_vllms_frames(tiny_checkpoint, tmp_path):
    live, replay = (f"ipc://{tmp_path}/{name}" for name in "lr")
    config = {"enable_kv_cache_events": True, "endpoint": live, "replay_endpoint": replay}
    flag = f"--kv-events-config={json.dumps(config | {'topic': 'kv@pod@model'})}"
    with (
        zmq.Context() as context,
        context.socket(zmq.SUB) as sub,
        context.socket(zmq.DEALER) as ask,
    ):
        sub.rcvtimeo = ask.rcvtimeo = 30_000
        ask.linger = 0
        sub.subscribe("kv@")
        sub.connect(live)
        ask.connect(replay)
        with running_server(tiny_checkpoint, flag, "--max-seq-len=256") as server:
            for prompt in [7] * 64, [7] * 64 + [8] * 64:
                web.post(f"{server.url}/v1/completions", json={"prompt": prompt, "max_tokens": 1})
            messages = [sub.recv_multipart() for _ in range(2)]
            ask.send_multipart([b"", (1).to_bytes(8)])
            replayed = [ask.recv_multipart() for _ in range(2)]
    assert [each[:2] for each in messages] == [[b"kv@pod@model", n.to_bytes(8)] for n in (0, 1)]
    assert replayed == [[b"", *messages[1]], [b"", b"", b"\xff" * 8, b""]]
    (_, (cleared, first), rank), (_, (second,), _) = (
        msgspec.msgpack.decode(x[2]) for x in messages
    )
    assert (cleared, rank, first["parent_block_hash"]) == ({"type": "AllBlocksCleared"}, 0, None)
    assert len(second.pop("block_hashes")) * second.pop("block_size") == 64
    assert second == {
        "type": "BlockStored",
        "parent_block_hash": first["block_hashes"][-1],
        "token_ids": [8] * 64,
        "lora_id": None,
        "medium": "GPU",
        "lora_name": None,
    }


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"endpiont": ""}, "unknown field `endpiont`. Its keys are"),
        ({"publisher": "kafka"}, "'kafka' - at `\\$.publisher`"),
        ({"endpoint": "5557"}, "cannot use 5557: Invalid argument"),
        ({"endpoint": "ipc://FOLDER/no/socket"}, "/no/socket_dp2: No such file"),
    ],
)
def test_a_wrong_config_says_what_is_wrong(config, message, tmp_path):
    config = {key: value.replace("FOLDER", str(tmp_path)) for key, value in config.items()}
    with pytest.raises(StartupError, match=message):
        open_publisher(config | {"enable_kv_cache_events": True}, 2)
