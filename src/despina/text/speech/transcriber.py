"""A sound is read window by window. Each begins where the last one's finished segments end."""

import asyncio
import hashlib
import os
import zlib
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from despina.errors import InvalidRequest
from despina.protocol.generation import GenerateRequest, Logprob, Sampling, TokenGenerator
from despina.protocol.media import Placement, SpeechInfo
from despina.system.spelling import quoted
from despina.text.options import SpeechOptions, sampling_fields, scheduling_fields
from despina.text.speech.segments import split_window
from despina.text.speech.sound import HOP, RATE, Spectrogram, spectrogram
from despina.text.tokenizer import Tokenizer

Task = Literal["transcribe", "translate"]

_FIRST_LOGITS = Sampling(max_tokens=1, logprobs=0, logits=True)


class Segment(msgspec.Struct, kw_only=True):
    """As in OpenAI's `verbose_json`. The last four are of its whole window."""

    id: int
    seek: int  # The window's first frame.
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class Transcript(NamedTuple):
    language: str  # Its name in English.
    duration_s: float
    segments: AsyncIterator[Segment]


class Transcriber:
    def __init__(self, tokenizer: Tokenizer, engine: TokenGenerator, info: SpeechInfo) -> None:
        self._tokenizer, self._engine, self._info = tokenizer, engine, info
        self._special, self._window_frames = info.tokens, info.num_frames
        self._languages = {name[2:-2]: x for name, x in info.tokens.lang_to_id.items()}
        # Threads of its own, so that nothing else waits behind long sounds.
        self._threads = ThreadPoolExecutor(min(os.cpu_count() or 1, 8), "sounds")

    async def start(
        self, file: bytes, task: Task, options: SpeechOptions, *, timed: bool, detailed: bool
    ) -> Transcript:
        """Unless it is `timed`, a short sound is one segment. `detailed` gives `no_speech_prob`."""
        special, language = self._special, self._language_of(options.get("language"))
        if task == "translate" and task not in special.task_to_id:
            raise InvalidRequest("This model knows English alone, so it cannot translate.")
        prompt = await self._context(options.get("prompt", "").strip())
        sound = await asyncio.get_running_loop().run_in_executor(
            self._threads, spectrogram, file, self._info.num_mel_bins, self._window_frames
        )
        if language is None:
            logits = await self._first_logits(self._window(sound, 0), options)
            language = max(self._languages, key=lambda code: logits[self._languages[code]])
        start = [special.decoder_start_token_id]
        start += [self._languages[language], special.task_to_id[task]] if self._languages else []
        if not timed and sound.num_frames <= self._window_frames:
            start.append(special.no_timestamps_token_id)
        segments = self._segments(sound, prompt + start, options, detailed)
        return Transcript(LANGUAGES.get(language, language), sound.duration_s, segments)

    def _language_of(self, given: str | None) -> str | None:
        """Its code. It may be given by name, or with a region."""
        known = self._languages or ["en"]
        if not given:
            return None if self._languages else "en"
        code = TO_LANGUAGE_CODE.get(given.lower(), given.lower().partition("-")[0])
        if code not in known:
            raise InvalidRequest(
                f"is {quoted(given)}, but this model knows {', '.join(known)}.", param="language"
            )
        return code

    async def _context(self, prompt: str) -> list[int]:
        """The prompt's end, in half of the decoder's positions at most."""
        if not prompt:
            return []
        if self._special.prev_sot_token_id is None:
            raise InvalidRequest("needs prev_sot_token_id in the model's files.", param="prompt")
        most = (self._engine.info.max_seq_len - self._info.num_tokens) // 2 - 1
        token_ids = await self._tokenizer.encode_end(f" {prompt}", most, False)
        return [self._special.prev_sot_token_id, *self._words(token_ids)[-most:]]

    async def _segments(
        self, sound: Spectrogram, prompt: list[int], options: SpeechOptions, detailed: bool
    ) -> AsyncIterator[Segment]:
        special, seek, count = self._special, 0, 0
        fields = sampling_fields({"temperature": 0.0, **options})
        sampling = Sampling(**fields, end_token_ids=[special.eos_token_id], logprobs=0)
        while seek < sound.num_frames:
            window, no_speech = self._window(sound, seek), 0.0
            if detailed:
                logits = await self._first_logits(window, options)
                log_total = np.logaddexp.reduce(logits)
                no_speech = float(np.exp(logits[special.no_timestamps_token_id - 1] - log_total))
            token_ids, logprobs = await self._generate(window, prompt, sampling, options)
            token_ids = [each for each in token_ids if each != special.eos_token_id]
            size = min(sound.num_frames - seek, self._window_frames)
            pieces, advance = split_window(token_ids, special.first_timestamp, size)
            whole = self._text(token_ids).encode()
            for start, end, own in pieces:
                if (text := self._text(own)).strip():
                    yield Segment(
                        id=count,
                        seek=seek,
                        start=(seek + start) * HOP / RATE,
                        end=(seek + end) * HOP / RATE,
                        text=text,
                        tokens=own,
                        temperature=sampling.temperature,
                        avg_logprob=sum(each.value for each in logprobs) / len(logprobs),
                        compression_ratio=len(whole) / len(zlib.compress(whole)),
                        no_speech_prob=no_speech,
                    )
                    count += 1
            seek += advance

    def _window(self, sound: Spectrogram, seek: int) -> list[Placement]:
        frames = sound.values[:, seek : seek + self._window_frames]
        values = np.pad(frames, ((0, 0), (0, self._window_frames - frames.shape[1]))).tobytes()
        return self._info.window(hashlib.sha256(values).digest(), values)

    async def _first_logits(
        self, window: list[Placement], options: SpeechOptions
    ) -> NDArray[np.float32]:
        """They tell the language, or that nobody speaks. The window stays in the prefix cache."""
        start = [self._special.decoder_start_token_id]
        _, (first,) = await self._generate(window, start, _FIRST_LOGITS, options)
        return np.frombuffer(first.logits, np.float32)

    async def _generate(
        self, window: list[Placement], text: list[int], sampling: Sampling, options: SpeechOptions
    ) -> tuple[list[int], list[Logprob]]:
        prompt = [0] * self._info.num_tokens + text
        request = GenerateRequest(prompt, sampling, media=window, **scheduling_fields(options))
        generation = self._engine.generate(request)
        try:
            deltas = [each async for each in generation]
        finally:
            generation.cancel()
        token_ids = [token for each in deltas for token in each.token_ids]
        return token_ids, [logprob for each in deltas for logprob in each.logprobs or ()]

    def _words(self, token_ids: list[int]) -> list[int]:
        return [each for each in token_ids if each < self._special.eos_token_id]

    def _text(self, token_ids: list[int]) -> str:
        return self._tokenizer.decode(self._words(token_ids))
