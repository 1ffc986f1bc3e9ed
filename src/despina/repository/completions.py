"""Counting the requests that reach an LLM by its own routes, and not as a KServe model."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from despina.text.generator import TextGenerator


@dataclass(slots=True)
class Completion:
    """Its route says which LLM it chose, and if it ended a stream with an error."""

    llm: TextGenerator | None = None
    failed: bool = False


_current = ContextVar[Completion]("completion")


def current_completion() -> Completion:
    return _current.get(None) or Completion()


class Completions:
    def __init__(self, llms: Mapping[str, TextGenerator]) -> None:
        self._llms = llms
        self.num_open = 0
        self.succeeded, self.failed = Counter[str](), Counter[str]()  # By the LLM's name.

    @contextmanager
    def counting(self) -> Iterator[None]:
        """A request whose client has left counts as neither."""
        token = _current.set(completion := Completion())
        self.num_open += 1
        outcome = None
        try:
            yield
            outcome = self.failed if completion.failed else self.succeeded
        except Exception as error:
            outcome = None if isinstance(error, ConnectionError) else self.failed
            raise
        finally:
            self.num_open -= 1
            _current.reset(token)
            for name, llm in self._llms.items():
                if outcome is not None and (llm is completion.llm or len(self._llms) == 1):
                    outcome[name] += 1
