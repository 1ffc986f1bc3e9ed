"""What a trainer may tell an engine to do between steps, and the state that this leaves it in."""

from typing import Any, Literal, TypeVar

import msgspec

from despina.errors import InvalidRequest

Fields = TypeVar("Fields")

# What becomes of open requests: they fail, they finish first, or they stay and go on later.
PauseMode = Literal["abort", "wait", "keep"]
MemoryTag = Literal["weights", "kv_cache"]  # The second includes the workspaces.

MEMORY_TAGS: tuple[MemoryTag, ...] = "weights", "kv_cache"


class WeightsSource(msgspec.Struct, frozen=True):
    folder: str
    stamp: bytes  # It changes when a file there does.


class ControlState(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """An engine tells all its clients of each change."""

    paused: PauseMode | None = None  # With "keep" new requests wait, and otherwise are refused.
    asleep: tuple[MemoryTag, ...] = ()
    has_weights: bool = True
    source: WeightsSource | None = None  # Of the latest update.

    @property
    def refusal(self) -> str:
        """Why it takes no requests, if it takes none."""
        if self.paused == "keep":
            return ""
        if self.asleep:
            return "The engine is asleep. Retry the request after wake_up."
        if not self.has_weights:
            return (
                "The engine has no weights, after sleep at level 2, a failed update or a restart. "
                "Load them again."
            )
        return "The engine is paused. Retry the request after resume." if self.paused else ""


class Pause(msgspec.Struct, tag=True):
    mode: PauseMode = "abort"
    clear_cache: bool = True


class Resume(msgspec.Struct, tag=True):
    pass


class Sleep(msgspec.Struct, tag=True):
    """Level 0 only stops the steps. 1 moves the weights to host memory, and 2 drops them."""

    level: Literal[0, 1, 2] = 1
    mode: PauseMode = "abort"


class WakeUp(msgspec.Struct, tag=True):
    """Steps go on once no memory is asleep. The tag "scheduling" stands for none."""

    tags: tuple[Literal[MemoryTag, "scheduling"], ...] = MEMORY_TAGS


class ResetPrefixCache(msgspec.Struct, tag=True):
    reset_running_requests: bool = False


class CheckWeights(msgspec.Struct, tag=True):
    """All of loading them, except that nothing is kept."""

    folder: str | None


class LoadWeights(msgspec.Struct, tag=True):
    """They have just been checked. No folder stands for the one that they last came from."""

    folder: str | None


class Restore(msgspec.Struct, tag=True):
    """For an engine that takes the place of one that was in this state."""

    state: ControlState


Command = Pause | Resume | Sleep | WakeUp | ResetPrefixCache | CheckWeights | LoadWeights | Restore
RankCommand = Sleep | WakeUp | CheckWeights | LoadWeights  # Every rank has a part in these.


class Done(msgspec.Struct, tag=True, array_like=True):
    """The answer to the oldest command that has had none."""

    error: str = ""
    code: str = ""  # That of a `DespinaError`.


class Aborted(msgspec.Struct, tag=True, array_like=True):
    """The client is to fail and cancel all its requests."""


def read_fields(fields: dict[str, Any], kind: type[Fields]) -> Fields:
    """From what a user has given. Numbers and truth values may be text."""
    try:
        return msgspec.convert(fields, kind, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidRequest(f"The request is not valid: {str(error)[:300]}.") from None
