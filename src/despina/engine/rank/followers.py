"""How the ranks of an engine find each other, and how rank 0 has the others follow its steps."""

import ipaddress
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NoReturn

import msgspec
import torch

from despina.engine.control.ranks import RankControl
from despina.engine.execute.runner import Runner
from despina.engine.rank.collectives import GlooGroup, NcclGroup, RankLost, Store
from despina.engine.steps import Masks, Step, StepResult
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
    store_port: int
    use_nccl: bool


class Order(msgspec.Struct, tag=True):
    step: Step


_FromLeader = Order | RankCommand


@dataclass
class Ranks:
    group: Group = field(default_factory=Group)
    channels: list[peers.Channel] = field(default_factory=list)  # To the followers, or the leader.
    followers: list[Address] = field(default_factory=list)  # Known to the leader alone.
    leader_host: str = ""


def gather_followers(joined: list[tuple[Join, peers.Channel]], device: torch.device) -> Ranks:
    joined = sorted(joined, key=lambda each: each[0].rank)
    ends = [(each.socket.getsockname()[0], each.socket.getpeername()[0]) for _, each in joined]
    # A follower on this machine may have come by loopback, which is no use to the others.
    own = min((ours for ours, _ in ends), key=_is_loopback)
    hosts = [own, *(own if _is_loopback(theirs) else theirs for _, theirs in ends)]
    gpus = [_gpu_of(device), *(join.gpu for join, _ in joined)]
    if any(gpus) != all(gpus):
        raise StartupError("Only some of the ranks have a GPU. Give each one, or use --device cpu.")
    store = Store(own)
    welcome = Welcome(hosts, store.port, use_nccl=all(gpus) and len(set(gpus)) == len(gpus))
    for _, channel in joined:
        channel.send(welcome)
    followers = [Address(hosts[join.rank], join.port) for join, _ in joined]
    return Ranks(_group(store, 0, welcome, device), [each for _, each in joined], followers, own)


def join_leader(leader: Address, rank: int, listener: socket.socket, device: torch.device) -> Ranks:
    try:
        channel = peers.dial(leader)
    except OSError as error:
        raise StartupError(f"Rank {rank} cannot reach rank 0 at {leader}: {error}.") from None
    try:
        channel.send(Join(rank, listener.getsockname()[1], _gpu_of(device)))
        welcome = channel.receive(Welcome)
    except OSError as error:
        raise RankLost from error
    store = Store(welcome.hosts[0], welcome.store_port)
    return Ranks(_group(store, rank, welcome, device), [channel])


class Leader:
    """A runner whose steps the other ranks run too."""

    def __init__(self, runner: Runner, followers: list[peers.Channel]) -> None:
        self._runner, self._followers, self.depth = runner, followers, runner.depth

    def launch(self, step: Step, masks: Masks) -> Callable[[], StepResult]:
        """The others need no masks, since they take this rank's tokens."""
        try:
            for follower in self._followers:
                follower.send(Order(step))
        except OSError as error:
            raise RankLost from error
        return self._runner.launch(step, masks)


def on_all_ranks(
    own: RankControl, followers: list[peers.Channel], command: RankCommand
) -> list[Done]:
    try:
        for follower in followers:
            follower.send(command)
        return [own.run(command), *(each.receive(Done) for each in followers)]
    except OSError as error:
        raise RankLost from error


def follow(runner: Runner, control: RankControl, leader: peers.Channel) -> NoReturn:
    """Between steps it waits on its socket, never in a collective, where NCCL would spin."""
    with suppress(ConnectionError, TimeoutError):
        while True:
            if isinstance(message := leader.receive(_FromLeader), Order):
                runner.launch(message.step, ())
            else:
                leader.send(control.run(message))
    raise RankLost


def _group(store: Store, rank: int, welcome: Welcome, device: torch.device) -> Group:
    size = len(welcome.hosts)
    if welcome.use_nccl:
        return NcclGroup(store, rank, size, device)
    return GlooGroup(store, rank, size, welcome.hosts[rank])


def _gpu_of(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""


def _is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback
