"""How the ranks of an engine find each other, and how rank 0 has the others follow its steps."""

import ipaddress
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NoReturn

import msgspec
import torch

from despina.engine.control.ranks import RankControl
from despina.engine.execute.runner import Runner
from despina.engine.rank.collectives import GlooGroup, NcclGroup, RankLost, Store
from despina.engine.steps import Bitmask, Masks, Step, StepResult
from despina.errors import StartupError
from despina.models.group import Group
from despina.protocol import peers
from despina.protocol.control import Done, RankCommand
from despina.protocol.messages import Address


class Join(msgspec.Struct, tag=True):
    rank: int
    port: int  # Where it serves its KV.
    gpu: str  # Its UUID, or nothing on a CPU.


class Welcome(msgspec.Struct):
    hosts: list[str]  # By rank, each as the others can reach it.
    tp_size: int
    store_port: int
    use_nccl: bool


class Order(msgspec.Struct, tag=True):
    step: Step
    masks: list[Bitmask] = []
    wants_result: bool = False


class Loaded(msgspec.Struct):
    lora_shapes: dict[str, tuple[int, int]]


class Result(msgspec.Struct):
    result: StepResult


_FromLeader = Order | RankCommand


@dataclass
class Ranks:
    group: Group = field(default_factory=Group)
    stages: Group = field(default_factory=Group)
    channels: list[peers.Channel] = field(default_factory=list)  # To the followers, or the leader.
    followers: list[Address] = field(default_factory=list)  # Known to the leader alone.
    leader_host: str = ""


def gather_followers(
    joined: list[tuple[Join, peers.Channel]], tp_size: int, device: torch.device
) -> Ranks:
    joined = sorted(joined, key=lambda each: each[0].rank)
    ends = [(each.socket.getsockname()[0], each.socket.getpeername()[0]) for _, each in joined]
    # A follower on this machine may have come by loopback, which is no use to the others.
    own = min((ours for ours, _ in ends), key=_is_loopback)
    hosts = [own, *(own if _is_loopback(theirs) else theirs for _, theirs in ends)]
    gpus = [_gpu_of(device), *(join.gpu for join, _ in joined)]
    if any(gpus) != all(gpus):
        raise StartupError("Only some of the ranks have a GPU. Give each one, or use --device cpu.")
    store = Store(own)
    welcome = Welcome(
        hosts, tp_size, store.port, use_nccl=all(gpus) and len(set(gpus)) == len(gpus)
    )
    for _, channel in joined:
        channel.send(welcome)
    followers = [Address(hosts[join.rank], join.port) for join, _ in joined]
    return Ranks(*_groups(store, 0, welcome, device), [each for _, each in joined], followers, own)


def join_leader(leader: Address, rank: int, listener: socket.socket, device: torch.device) -> Ranks:
    try:
        channel = peers.dial(leader)
    except OSError as error:
        raise StartupError(f"Rank {rank} cannot reach rank 0 at {leader}: {error}.") from None
    with among_ranks():
        channel.send(Join(rank, listener.getsockname()[1], _gpu_of(device)))
        welcome = channel.receive(Welcome)
    store = Store(welcome.hosts[0], welcome.store_port)
    return Ranks(*_groups(store, rank, welcome, device), [channel])


class Leader:
    """A runner whose steps the other ranks run too. The last stage's first rank samples."""

    def __init__(self, runner: Runner, ranks: Ranks) -> None:
        self._runner, self._followers, stages = runner, ranks.channels, ranks.stages
        self._sampler = None if stages.alone else ranks.channels[-ranks.group.size]
        self.depth = runner.depth if stages.alone else stages.size

    def await_near_end(self) -> None:
        if not self._sampler:  # A pipeline's first stage must have the next step at once.
            self._runner.await_near_end()

    def launch(self, step: Step, masks: Masks) -> Callable[[], StepResult]:
        """The others need no masks, since they take its tokens."""
        with among_ranks():
            for follower in self._followers:
                samples = follower is self._sampler
                follower.send(Order(step, [*masks], True) if samples else Order(step))
        own = self._runner.launch(step, masks)
        return self._receive_result if self._sampler else own

    def _receive_result(self) -> StepResult:
        assert self._sampler
        with among_ranks():
            message: Result = self._sampler.receive(Result)
        return message.result


def on_all_ranks(
    own: RankControl, followers: list[peers.Channel], command: RankCommand
) -> list[Done]:
    with among_ranks():
        for follower in followers:
            follower.send(command)
        return [own.run(command), *(each.receive(Done) for each in followers)]


def follow(runner: Runner, control: RankControl, leader: peers.Channel) -> NoReturn:
    """Between steps it waits on its socket, never in a collective, where NCCL would spin."""

    def report(result: Callable[[], StepResult]) -> None:
        try:
            leader.send(Result(result()))
        except Exception:  # Or the leader would wait until its watchdog ends it.
            leader.socket.shutdown(socket.SHUT_RDWR)
            raise

    reporter = ThreadPoolExecutor(1, "results")  # The leader may be writing, and not reading.
    with suppress(ConnectionError, TimeoutError):
        while True:
            if isinstance(message := leader.receive(_FromLeader), Order):
                result = runner.launch(message.step, message.masks)
                if message.wants_result:
                    reporter.submit(report, result)
            else:
                leader.send(control.run(message))
    raise RankLost


@contextmanager
def among_ranks() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RankLost from error


def _groups(store: Store, rank: int, welcome: Welcome, device: torch.device) -> tuple[Group, Group]:
    def group(name: str, place: int, size: int) -> Group:
        if size == 1:
            return Group()
        if welcome.use_nccl:
            return NcclGroup(store.of_group(name), place, size, device)
        return GlooGroup(store.of_group(name), place, size, welcome.hosts[rank])

    (stage, shard), stages = divmod(rank, welcome.tp_size), len(welcome.hosts) // welcome.tp_size
    return group(f"stage {stage}", shard, welcome.tp_size), group(f"shard {shard}", stage, stages)


def _gpu_of(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""


def _is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback
