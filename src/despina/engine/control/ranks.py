"""Each rank's part in a command: its own memory, and its own share of the weights."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from despina.engine.control.memory import Memory
from despina.errors import DespinaError, InvalidRequest, StartupError, Unavailable
from despina.models.updates import WeightUpdater
from despina.protocol.control import CheckWeights, Done, LoadWeights, RankCommand, Sleep, WakeUp

logger = logging.getLogger(__name__)


@dataclass
class RankControl:
    memory: Memory
    caches: list[Tensor]  # They hold nothing of use while no sequence has a slot.
    updater: WeightUpdater | str  # Or why the weights cannot be replaced.
    on_progress: Callable[[], None] = lambda: None

    def run(self, command: RankCommand) -> Done:
        try:
            self._run(command)
        except StartupError as error:
            return Done(str(error), InvalidRequest.code)
        except DespinaError as error:
            return Done(str(error), error.code)
        except torch.OutOfMemoryError:
            return Done(
                "The GPU lacks the memory to prepare one layer. Sleep, and wake only the weights "
                "for the update, or lower --gpu-memory-utilization.",
                Unavailable.code,
            )
        except Exception as error:  # Whatever a library makes of a damaged file.
            logger.exception("%s has failed.", type(command).__name__)
            return Done(f"{type(error).__name__}: {error}", DespinaError.code)
        finally:
            torch.cuda.empty_cache()  # A trainer may share the GPU.
        return Done()

    def _run(self, command: RankCommand) -> None:
        match command:
            case Sleep(level):
                self.memory.sleep(self.caches + (self._updater().tensors if level == 2 else []))
            case WakeUp(tags):
                self.memory.wake(tags)
            case CheckWeights(str(folder)):
                self._updater().check(Path(folder), lambda _: self.on_progress())
            case LoadWeights(str(folder)):
                self._updater().load(Path(folder), lambda _: self.on_progress())

    def _updater(self) -> WeightUpdater:
        if isinstance(self.updater, str):
            raise InvalidRequest(self.updater)
        return self.updater
