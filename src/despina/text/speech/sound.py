"""From a sound's file to Whisper's log-mel spectrogram."""

import io
from typing import NamedTuple

import av
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from transformers.audio_utils import mel_filter_bank, window_function

from despina.errors import InvalidRequest

MAX_SOUND_S = 7200
RATE, HOP = 16000, 160  # Samples in a second, and from one frame to the next.

_FFT_SIZE = 400
_FRAMES_AT_ONCE = 1000
# Without a list, FFmpeg would also follow playlists to other files and hosts.
_FORMATS = "wav", "flac", "mp3", "ogg", "mp4", "webm", "aac", "aiff"


class Spectrogram(NamedTuple):
    values: NDArray[np.float32]  # [mel bin, frame]
    duration_s: float

    @property
    def num_frames(self) -> int:
        """Those of the sound itself, without the silence that fills a first window."""
        return max(round(self.duration_s * RATE) // HOP, 1)


def spectrogram(file: bytes, num_mel_bins: int, least_frames: int) -> Spectrogram:
    samples = decode_sound(file)
    padded = np.pad(samples, (0, max(least_frames * HOP - len(samples), 0)))
    frames = sliding_window_view(np.pad(padded, _FFT_SIZE // 2, "reflect"), _FFT_SIZE)[::HOP][:-1]
    window = window_function(_FFT_SIZE) / 2**15
    bins = 1 + _FFT_SIZE // 2
    filters = mel_filter_bank(bins, num_mel_bins, 0, RATE / 2, RATE, "slaney", "slaney")
    values = np.empty((num_mel_bins, len(frames)), np.float32)
    for start in range(0, len(frames), _FRAMES_AT_ONCE):
        some = slice(start, start + _FRAMES_AT_ONCE)
        power = np.abs(np.fft.rfft(frames[some] * window)) ** 2
        values[:, some] = np.log10(np.maximum(power @ filters, 1e-10)).T / 4 + 1
    return Spectrogram(values.clip(values.max() - 2, out=values), len(samples) / RATE)


def decode_sound(file: bytes) -> NDArray[np.int16]:
    """Its first stream of sound, in one channel at `RATE`."""
    resampler, samples = av.AudioResampler("s16", "mono", RATE), bytearray()
    allowed = {"format_whitelist": ",".join(_FORMATS)}
    try:
        with av.open(io.BytesIO(file), "r", container_options=allowed) as container:
            _check_length((container.duration or 0) / av.time_base)
            for frame in container.decode(audio=0):
                samples += b"".join(x.to_ndarray().tobytes() for x in resampler.resample(frame))
                _check_length(len(samples) / 2 / RATE)
            samples += b"".join(x.to_ndarray().tobytes() for x in resampler.resample(None))
    except InvalidRequest:
        raise
    except (av.FFmpegError, IndexError, ValueError, OSError):
        samples.clear()
    if not samples:
        raise InvalidRequest(
            f"is empty or damaged, or has no sound as {', '.join(_FORMATS)}. Save it again.",
            param="file",
        )
    return np.frombuffer(samples, np.int16)


def _check_length(seconds: float) -> None:
    if seconds > MAX_SOUND_S:
        raise InvalidRequest(f"lasts over {MAX_SOUND_S} s. Split it.", param="file")
