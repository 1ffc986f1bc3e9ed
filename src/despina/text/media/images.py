"""A prompt's images: read and resized side by side, and then placed among its tokens."""

import asyncio
import hashlib
import os
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from PIL import Image

from despina.errors import InvalidRequest, PromptTooLong
from despina.protocol.generation import EngineInfo
from despina.protocol.media import Placement
from despina.protocol.settings import EngineSettings
from despina.text.media.decoding import decode_image
from despina.text.media.processors import PROCESSORS, Processed
from despina.text.media.prompt import MediaPrompt
from despina.text.media.sources import MediaSources, check_size
from despina.text.tokenizer import Tokenizer

_CACHE_BYTES = 2**28  # A conversation brings its images again with every turn.
_IMAGES_AT_ONCE = 4  # Of one prompt.


class ImageReader:
    """Only the event loop's thread may use it."""

    def __init__(
        self, folder: Path, tokenizer: Tokenizer, info: EngineInfo, settings: EngineSettings
    ) -> None:
        """Blocks. It raises whatever a faulty configuration makes its processor raise."""
        assert info.encoder
        self._processor = processor = PROCESSORS[info.architecture](
            folder, tokenizer.pretrained, info.encoder, settings.mm_processor_kwargs or {}
        )
        processor.process(Image.new("RGB", (64, 64)))
        self.placeholder = processor.placeholder
        self._token_id = tokenizer.vocabulary.added_ids[processor.token]
        self._tokenizer, self._max_images = tokenizer, settings.max_images
        self._sources = MediaSources(
            settings.allowed_media_domains, settings.allowed_local_media_path
        )
        # Threads of its own, so that no text waits behind images to be tokenised.
        self._threads = ThreadPoolExecutor(min(os.cpu_count() or 1, 8), "images")
        self._cache: OrderedDict[bytes, Processed] = OrderedDict()  # By the file's digest.
        self._cached_bytes = 0

    async def prompt(
        self, text: str, images: Sequence[Any], add_special_tokens: bool, max_seq_len: int
    ) -> MediaPrompt:
        """`text` has a placeholder for each image, which is a URL, bytes or a Pillow image."""
        if len(images) > self._max_images:
            raise InvalidRequest(
                f"has {len(images)} images; the limit is {self._max_images}. Send fewer, or raise "
                "--limit-mm-per-prompt.",
                param="prompt",
            )
        first, *others = text.split(self.placeholder, len(images) + 1)
        self._check_count(self.placeholder, len(others), len(images))
        processed = await self._process_all(images, max_seq_len)
        text = first + "".join(x.text + after for x, after in zip(processed, others, strict=True))
        token_ids = await self._tokenizer.encode(
            text, add_special_tokens=add_special_tokens, max_seq_len=max_seq_len
        )
        media = [part for each in processed for part in each.media]
        self._check_count(self._processor.token, token_ids.count(self._token_id), len(media))
        prompt, start = MediaPrompt(), 0
        for each in media:
            prompt += token_ids[start : (at := token_ids.index(self._token_id, start))]
            prompt.media.append(Placement(len(prompt), each))
            prompt += [self._token_id] * each.num_tokens
            start = at + 1
        prompt += token_ids[start:]
        return prompt

    def _check_count(self, token: str, found: int, expected: int) -> None:
        if found != expected:
            raise InvalidRequest(
                f"has {'more' if found > expected else 'fewer'} {token} tokens than images. A "
                f"plain prompt needs one {self.placeholder} for each image. In a chat the template "
                "writes them: leave them out of the text, and put images in the user's messages.",
                param="prompt",
            )

    async def _process_all(self, images: Sequence[Any], max_seq_len: int) -> list[Processed]:
        """It gives up as soon as the prompt is too long, since small files can hold huge images."""
        turns, num_tokens, num_done = asyncio.Semaphore(_IMAGES_AT_ONCE), 0, 0

        async def process(number: int, image: Any) -> Processed:
            nonlocal num_tokens, num_done
            try:
                async with turns:
                    processed = await self._process(image)
            except InvalidRequest as error:
                which = f"an image (number {number})" if len(images) > 1 else "an image"
                raise InvalidRequest(f"has {which} that {error.problem}", param="prompt") from None
            num_tokens += sum(each.num_tokens for each in processed.media)
            num_done += 1
            if num_tokens >= max_seq_len:
                estimate = num_tokens * len(images) // num_done
                raise PromptTooLong(estimate, max_seq_len, is_estimate=True)
            return processed

        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(process(*each)) for each in enumerate(images, 1)]
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return [each.result() for each in tasks]

    async def _process(self, image: Any) -> Processed:
        if isinstance(image, Image.Image):
            return await self._decoded(image)
        if not isinstance(image, str | bytes):
            raise InvalidRequest("is not a URL, the bytes of a file, or a Pillow image.")
        file = await self._sources.read(image) if isinstance(image, str) else image
        check_size(len(file))
        key = (await asyncio.to_thread(hashlib.sha256, file)).digest()
        processed = self._cache.get(key) or await self._decoded(file)
        if key not in self._cache:
            self._cache[key] = processed
            self._cached_bytes += _num_bytes(processed)
        self._cache.move_to_end(key)
        while self._cached_bytes > _CACHE_BYTES:
            self._cached_bytes -= _num_bytes(self._cache.popitem(last=False)[1])
        return processed

    async def _decoded(self, image: bytes | Image.Image) -> Processed:
        return await asyncio.get_running_loop().run_in_executor(
            self._threads, lambda: self._processor.process(decode_image(image))
        )


def _num_bytes(processed: Processed) -> int:
    return sum(each.num_bytes for each in processed.media)
