"""Where other machines find a worker: the tasks that run its other ranks, and proxies."""

import asyncio
import errno
import socket
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from despina.cluster.launch import wire
from despina.cluster.launch.stalls import Report
from despina.cluster.routing.worker import Worker
from despina.errors import StartupError
from despina.models.weights.checkpoint import tokenizer_files
from despina.protocol import peers
from despina.protocol.messages import Failed, RankSpec

JOIN_TIMEOUT_S = 300.0


class Rendezvous:
    def __init__(self, host: str, port: int) -> None:
        try:
            self._listener = peers.listen(host, port)
        except (OSError, OverflowError, UnicodeError) as error:
            busy = getattr(error, "errno", None) == errno.EADDRINUSE
            remedy = "Set MASTER_PORT to another." if busy else "Check the address."
            raise StartupError(f"Cannot listen on {host}, port {port}: {error}. {remedy}") from None
        self.port: int = self._listener.getsockname()[1]
        self._loop = asyncio.get_running_loop()
        self._tasks = defaultdict[int, asyncio.Queue[socket.socket]](asyncio.Queue)  # By rank.
        self._subject = asyncio.Future[tuple[Worker, str, Path]]()
        self._visits: set[asyncio.Task[Any]] = set()

    def publish(self, worker: Worker, model_name: str, tokenizer: Path) -> None:
        self._subject.set_result((worker, model_name, tokenizer))

    @contextmanager
    def open(self) -> Iterator[None]:
        peers.admit_peers(self._listener, lambda c: self._loop.call_soon_threadsafe(self._admit, c))
        try:
            yield
        finally:
            self._listener.shutdown(socket.SHUT_RDWR)
            self._listener.close()
            for visit in self._visits:
                visit.cancel()
            for waiting in self._tasks.values():
                while not waiting.empty():
                    waiting.get_nowait().close()

    async def run_follower(self, spec: RankSpec, leader_port: int, report: Report) -> str:
        """Run a rank in the remote task that offers to run it."""
        try:
            task = await asyncio.wait_for(self._tasks[spec.rank].get(), JOIN_TIMEOUT_S)
        except TimeoutError:
            return (
                f"The task of rank {spec.rank} has not connected. Check that it can reach this one."
            )
        ending = asyncio.create_task(self._run_there(task, wire.Start(spec, leader_port), report))
        self._keep(ending)
        try:
            return await asyncio.shield(ending)
        except asyncio.CancelledError:
            with suppress(OSError):
                peers.Channel(task).send(wire.Stop())  # It is too small to block.
            raise

    async def _run_there(self, task: socket.socket, order: wire.Start, report: Report) -> str:
        try:
            await wire.send(task, order)
            while not isinstance(heard := await wire.receive(task, wire.Activity | Failed), Failed):
                report(heard)
        except BaseException as error:
            task.close()
            if not isinstance(error, OSError):
                raise
            return f"The task of rank {order.spec.rank} has disconnected."
        self._tasks[order.spec.rank].put_nowait(task)
        return heard.message

    def _admit(self, channel: peers.Channel) -> None:
        channel.socket.setblocking(False)
        self._keep(asyncio.create_task(self._receive(channel.socket)))

    def _keep(self, visit: asyncio.Task[Any]) -> None:
        self._visits.add(visit)
        visit.add_done_callback(self._visits.discard)

    async def _receive(self, peer: socket.socket) -> None:
        with peer, suppress(OSError):
            wish = await wire.receive(peer, wire.Offer | wire.Ask)
            if isinstance(wish, wire.Offer):
                self._tasks[wish.rank].put_nowait(peer.dup())
                return
            worker, name, folder = await asyncio.shield(self._subject)
            files = await asyncio.to_thread(tokenizer_files, folder) if wish.wants_tokenizer else {}
            await worker.wait_until_ready()
            await wire.send(peer, wire.WorkerInfo(name, worker.client.address.port, files))
