"""Rank 0's side of a trainer's commands: bringing the steps to a halt, and keeping the state."""

import hashlib
import logging
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

from msgspec.structs import replace

from despina.engine.engine import Engine
from despina.errors import DespinaError, InvalidRequest, StartupError, error_with_code
from despina.models.weights.checkpoint import weight_files
from despina.protocol.control import (
    MEMORY_TAGS,
    Aborted,
    CheckWeights,
    Command,
    ControlState,
    Done,
    LoadWeights,
    Pause,
    PauseMode,
    RankCommand,
    ResetPrefixCache,
    Restore,
    Resume,
    Sleep,
    WakeUp,
    WeightsSource,
)

logger = logging.getLogger(__name__)

Work = Iterator[None]  # It yields while it waits for the engine.


class Clients(Protocol):
    def tell_all(self, message: ControlState | Aborted) -> None: ...

    def hold_requests(self, holds: bool) -> None:
        """While they are held, new requests do not reach the engine."""

    def revoke_leases(self) -> None: ...


class Controller:
    """Commands run one at a time, in order. The engine steps only if it is whole and not paused."""

    def __init__(
        self,
        engine: Engine,
        checkpoint: Path,
        on_ranks: Callable[[RankCommand], list[Done]],
        on_weights: Callable[[Path], None],
        *,
        can_sleep: bool,
    ) -> None:
        self.state = ControlState()
        self.clients: Clients
        self.pending = deque[tuple[Work, Callable[[Done], None]]]()
        self._engine, self._scheduler = engine, engine.scheduler
        self._on_ranks, self._on_weights, self._can_sleep = on_ranks, on_weights, can_sleep
        self._checkpoint = checkpoint
        self._checked: WeightsSource | None = None

    def take(self, command: Command, answer: Callable[[Done], None]) -> None:
        self.pending.append((self._work(command), answer))

    def proceed(self) -> None:
        """Call it before each `Engine.advance`, while any command is pending."""
        while self.pending:
            (work, answer), done = self.pending[0], Done()
            try:
                for _ in work:
                    return
            except DespinaError as error:
                done = Done(str(error), error.code)
            self.pending.popleft()
            self._engine.paused = bool(self.state.paused) or not self._is_whole
            answer(done)

    @property
    def _is_whole(self) -> bool:
        return self.state.has_weights and not self.state.asleep

    @property
    def _latest_folder(self) -> str:
        return self.state.source.folder if self.state.source else str(self._checkpoint)

    def _work(self, command: Command) -> Work:
        match command:
            case Pause(mode, clear_cache):
                yield from self._pause(mode, mode)
                if clear_cache:
                    self._clear_cache()
            case Resume():
                if self.state.asleep:
                    raise InvalidRequest("The engine is asleep. Use wake_up, which also resumes.")
                self._set(paused=None)
            case Sleep(0, mode):
                yield from self._pause(mode, "keep")
            case Sleep():
                yield from self._sleep(command)
            case WakeUp(tags):
                self._run(command)
                asleep = tuple(tag for tag in self.state.asleep if tag not in tags)
                self._set(asleep=asleep, paused=self.state.paused if asleep else None)
            case ResetPrefixCache(reset_running_requests=False):
                self._scheduler.cache.clear()
            case ResetPrefixCache():
                yield from self._halt(drains=False)
                self._clear_cache()
            case CheckWeights(folder):
                self._check(folder or self._latest_folder)
            case LoadWeights(folder):
                yield from self._load(folder or self._latest_folder)
            case Restore(state):
                yield from self._restore(state)

    def _pause(self, mode: PauseMode, shown: PauseMode) -> Work:
        self._set(paused=shown)
        if mode == "abort":
            self.clients.tell_all(Aborted())
        yield from self._halt(drains=mode != "keep")

    def _halt(self, *, drains: bool) -> Work:
        if drains and self._is_whole:
            self._engine.paused = False
            self.clients.hold_requests(True)
            while not self._scheduler.idle:
                yield
            self.clients.hold_requests(False)
        self._engine.paused = True
        while self._engine.is_stepping:
            yield

    def _clear_cache(self) -> None:
        self._scheduler.preempt_all()
        self._scheduler.cache.clear()

    def _empty_cache(self) -> Work:
        """After this no hand-off reads or writes the cache, and no block can be found."""
        self._scheduler.preempt_all()
        self.clients.revoke_leases()
        while self._scheduler.stats.used_blocks:
            yield
        self._scheduler.cache.clear()

    def _sleep(self, command: Sleep) -> Work:
        if not self._can_sleep:
            raise InvalidRequest("Sleep above level 0 needs --enable-sleep-mode, at start.")
        if self.state.asleep == MEMORY_TAGS:
            return
        if self.state.asleep:
            raise InvalidRequest("The engine is partly awake. Wake all of it before it sleeps.")
        before = self.state.paused
        yield from self._pause(command.mode, command.mode)
        yield from self._empty_cache()
        outcomes = self._on_ranks(command)
        if all(each.error for each in outcomes):
            self._set(paused=before)
        else:  # If only some ranks sleep, waking them mends that.
            self._set(asleep=MEMORY_TAGS, has_weights=self.state.has_weights and command.level < 2)
        _raise_first(outcomes)

    def _check(self, folder: str) -> None:
        self._checked = None
        if "weights" in self.state.asleep:
            raise InvalidRequest("The weights are asleep. First use wake_up with the tag weights.")
        source = _source(folder)
        self._run(CheckWeights(folder))
        self._checked = source

    def _load(self, folder: str) -> Work:
        yield from self._halt(drains=not self.state.paused)
        yield from self._empty_cache()
        if "weights" in self.state.asleep or _source(folder) != self._checked:
            raise _changed(folder)
        try:
            self._run(LoadWeights(folder))
            self._on_weights(Path(folder))
            if _source(folder) != self._checked:
                raise _changed(folder)
        except DespinaError:
            self._set(has_weights=False)
            raise
        self._set(has_weights=True, source=self._checked)
        logger.info("The weights are now those in %s.", folder)

    def _restore(self, state: ControlState) -> Work:
        """It must never answer from the weights that it started with, if those were replaced."""
        self._set(paused=state.paused, has_weights=state.has_weights and not state.source)
        if state.has_weights and state.source:
            try:
                self._checked = state.source
                yield from self._load(state.source.folder)
            except DespinaError as error:
                logger.error("Requests are refused until the next update of weights. %s", error)
        if state.asleep:
            yield from self._sleep(
                Sleep(1 if self.state.has_weights else 2, state.paused or "wait")
            )
            yield from self._work(WakeUp(tuple(x for x in MEMORY_TAGS if x not in state.asleep)))

    def _run(self, command: RankCommand) -> None:
        _raise_first(self._on_ranks(command))

    def _set(self, **changes: Any) -> None:
        self.state = replace(self.state, **changes)
        self.clients.tell_all(self.state)


def _raise_first(outcomes: list[Done]) -> None:
    for outcome in outcomes:
        if outcome.error:
            raise error_with_code(outcome.code, outcome.error)


def _source(folder: str) -> WeightsSource:
    try:
        if not Path(folder).is_dir():
            raise StartupError(f"{folder} is not a folder. Give one with safetensors weights.")
        stats = [path.stat() for path in weight_files(Path(folder))]
    except (StartupError, OSError, ValueError) as error:
        raise InvalidRequest(str(error)) from None
    files = [(each.st_size, each.st_mtime_ns) for each in stats]
    return WeightsSource(folder, hashlib.sha256(repr(files).encode()).digest())


def _changed(folder: str) -> InvalidRequest:
    return InvalidRequest(
        f"The weights in {folder} have changed since they were checked. Load them again once they "
        "are written."
    )
