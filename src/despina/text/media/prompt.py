"""A prompt's token ids, with the media that some of them stand for."""

from despina.protocol.media import Placement


class MediaPrompt(list[int]):
    """To all but `media_of` it is a prompt like any other."""

    def __init__(self) -> None:
        super().__init__()
        self.media: list[Placement] = []


def media_of(prompt: list[int]) -> list[Placement]:
    return prompt.media if isinstance(prompt, MediaPrompt) else []
