"""The process of one rank, from its start to its loop."""

import gc
import queue
import socket
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from despina.engine.cache.handoff import wire
from despina.engine.cache.handoff.site import Site
from despina.engine.control.controller import Controller
from despina.engine.rank import followers
from despina.engine.rank.collectives import RankLost
from despina.engine.rank.publisher import open_publisher
from despina.engine.rank.service import Service
from despina.engine.startup import Startup
from despina.errors import StartupError
from despina.protocol import peers
from despina.protocol.messages import Address, Attach, Failed, Following, Progress, RankSpec
from despina.system.logs import configure_logging


class RankProcess:
    def __init__(self, spec: RankSpec, supervisor: socket.socket, listener: socket.socket) -> None:
        self._spec, self._supervisor, self._listener = spec, peers.Channel(supervisor), listener
        self._joining = queue.SimpleQueue[tuple[followers.Join, peers.Channel]]()
        self._started = threading.Event()
        self._site: Site
        self._service: Service

    def run(self) -> None:
        configure_logging(self._spec.logging, source=self._spec.name)
        peers.admit_peers(self._listener, self._serve_peer)
        with suppress(RankLost):  # Whoever watched that rank tells why.
            try:
                self._start_and_serve()
            except StartupError as error:
                with suppress(OSError):
                    self._supervisor.send(Failed(str(error)))
                    self._supervisor.read(1)  # If this ended first, the others would seem at fault.

    def _start_and_serve(self) -> None:
        spec = self._spec
        events_config = None if spec.rank else spec.settings.kv_events_config
        publisher = open_publisher(events_config, spec.worker_index)
        startup = Startup(Path(spec.checkpoint), spec.settings, self._supervisor.send)
        ranks = self._meet(startup.device)
        runner = startup.runner(ranks.group, ranks.stages)
        control = startup.control(runner)
        if spec.rank:
            self._site = startup.site()
            self._started.set()
            gc.freeze()
            self._supervisor.send(Following())
            with followers.among_ranks():
                ranks.channels[0].send(followers.Loaded(startup.lora_shapes))
            followers.follow(runner, control, ranks.channels[0])
        with followers.among_ranks():
            for follower in ranks.channels:
                startup.lora_shapes |= follower.receive(followers.Loaded).lora_shapes
        engine = startup.engine(followers.Leader(runner, ranks) if ranks.channels else runner)
        self._site = startup.site()
        addresses = [Address(ranks.leader_host, self._listener.getsockname()[1]), *ranks.followers]
        for rank, (host, port) in enumerate(addresses):
            heads = startup.kv_heads(rank)
            address = Address("" if host == ranks.leader_host else host, port)
            self._site.sources.append(wire.Source(address, heads.start, len(heads)))
        controller = Controller(
            engine,
            Path(spec.checkpoint),
            partial(followers.on_all_ranks, control, ranks.channels),
            lambda folder: setattr(self._site, "identity", startup.identity(folder)),
            can_sleep=spec.settings.enable_sleep_mode,
        )
        self._service = Service(engine, controller, self._site, ranks.followers, publisher)
        control.on_progress = self._service.show_life
        self._started.set()
        gc.freeze()  # Or each full collection would stall a step to walk PyTorch's modules.
        self._service.run(self._supervisor.socket)

    def _meet(self, device: torch.device) -> followers.Ranks:
        spec = self._spec
        if spec.settings.num_ranks == 1:
            return followers.Ranks()
        self._supervisor.send(Progress("Connecting the ranks"))
        if spec.leader:
            return followers.join_leader(spec.leader, spec.rank, self._listener, device)
        joined = [self._joining.get() for _ in range(1, spec.settings.num_ranks)]
        return followers.gather_followers(joined, spec.settings.tp_size, device)

    def _serve_peer(self, channel: peers.Channel) -> None:
        try:
            first = channel.receive(followers.Join | Attach | wire.ToSource)
        except OSError:
            return channel.close()
        if isinstance(first, followers.Join):
            return self._joining.put((first, channel))
        self._started.wait()
        if isinstance(first, Attach):
            self._service.attach(channel.socket)
        else:
            self._site.serve(channel, first)
