"""whisper-tiny through OpenAI's client, against `transformers`. A Piper voice speaks the sounds."""

# ruff: noqa: RUF001

import io
import json
import re
import subprocess
import wave
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
import onnxruntime
import openai
import pytest
import transformers
from checkpoints import downloaded
from clients import openai_client
from huggingface_hub import hf_hub_download
from repositories import ROOT
from servers import running_server, web

from despina.text.speech.sound import decode_sound, spectrogram

WHISPER = "openai/whisper-tiny"
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PHONEMES = [
    "ðə wˈɛðɚ ɪz vˈɛɹi nˈaɪs tədˈeɪ.",
    "plˈiːz ˈoʊpən ðə wˈɪndoʊ ænd klˈoʊz ðə dˈoːɹ.",
    "maɪ bɹˈʌðɚ wˈɜːks ɪn ɐ hˈɑːspɪɾəl nˌɪɹ ðə ɹˈɪvɚ.",
]
STYLE = "well you know i said the weather was so bad last week and it was very cold"
WORDS = "the weather is very nice today"


def encoded(samples, rate=22050, form="wav", codec="pcm_s16le", new_rate=None, layout="mono"):
    frame = av.AudioFrame.from_ndarray(np.float32(samples)[None], "flt", "mono")
    frame.sample_rate = rate
    with av.open(file := io.BytesIO(), "w", form) as container:
        stream = container.add_stream(codec, new_rate or rate, layout=layout)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


@pytest.fixture(scope="module")
def sentences():
    repository, name = VOICE
    voice = onnxruntime.InferenceSession(hf_hub_download(repository, name))
    ids = json.loads(Path(hf_hub_download(repository, f"{name}.json")).read_bytes())[
        "phoneme_id_map"
    ]

    def spoken(phonemes):
        tokens = [ids[each][0] for each in "_".join(f"^{phonemes}$")]
        given = {"input": [tokens], "input_lengths": [len(tokens)], "scales": np.float32([0, 1, 0])}
        return voice.run(None, given)[0].ravel()

    return [*map(spoken, PHONEMES)]


@pytest.fixture(scope="module")
def long_sound(sentences):
    return encoded(np.concatenate([np.pad(each, (0, 44100)) for each in sentences * 3]))


@pytest.fixture(scope="module")
def server():
    with running_server(WHISPER) as running:
        yield running
        running.wait_until_idle()


@pytest.fixture(scope="module")
def processor():
    return transformers.WhisperProcessor.from_pretrained(downloaded(WHISPER))


@pytest.fixture(scope="module")
def whisper():
    return transformers.WhisperForConditionalGeneration.from_pretrained(downloaded(WHISPER))


def features(processor, file):
    samples = decode_sound(file) / 2**15
    whole = {"truncation": False, "padding": "longest"} if len(samples) > 480000 else {}
    options = {"sampling_rate": 16000, "return_tensors": "pt", "return_attention_mask": True}
    return processor(samples, **options, **whole)


def transcribe(server, file, **options):
    return openai_client(server).audio.transcriptions.create(model="any", file=file, **options)


def test_the_spectrogram(processor, sentences, long_sound):
    for file in encoded(sentences[0]), long_sound:
        exact = features(processor, file).input_features[0].numpy()
        assert np.abs(spectrogram(file, 80, 3000).values - exact).max() < 1e-3


def test_alone_and_in_a_crowd(server, whisper, processor, sentences):
    def exact(file, **options):
        output = whisper.generate(**features(processor, file), **options)
        return processor.decode(output[0], skip_special_tokens=True).strip()

    files = [*map(encoded, sentences)]
    expected = [*map(exact, files)]
    assert WORDS in expected[0].lower()
    assert transcribe(server, files[0]).text == expected[0]
    with ThreadPoolExecutor(6) as threads:
        assert [*threads.map(lambda x: transcribe(server, x).text, files * 2)] == expected * 2
    prompt = processor.get_prompt_ids(STYLE, return_tensors="pt")
    prompted = transcribe(server, files[0], prompt=STYLE, response_format="text")
    assert prompted == exact(files[0], prompt_ids=prompt) + "\n" != expected[0] + "\n"
    translated = openai_client(server).audio.translations.create(
        model="any", file=files[1], extra_body={"language": "de"}
    )
    assert translated.text == exact(files[1], task="translate", language="de")


def test_a_long_sound_in_each_format(server, whisper, processor, long_sound):
    inputs = features(processor, long_sound)
    [exact] = whisper.generate(**inputs, return_timestamps=True, return_segments=True)["segments"]
    reply = transcribe(server, long_sound, response_format="verbose_json")
    assert (reply.language, reply.duration > 35) == ("english", True)
    assert len({each.seek for each in reply.segments}) > 1
    for found, wanted in zip(reply.segments, exact, strict=True):
        assert (found.start, found.end) == pytest.approx(
            (wanted["start"].item(), wanted["end"].item())
        )
        assert found.text == processor.decode(wanted["tokens"], skip_special_tokens=True)
        assert found.no_speech_prob < 0.5
    *deltas, done = transcribe(server, long_sound, stream=True)
    assert "".join(each.delta for each in deltas) == done.text == reply.text
    for form in "srt", "vtt":
        text = transcribe(server, long_sound, response_format=form, language="English")
        with av.open(io.BytesIO(text.encode())) as subtitles:  # FFmpeg's reading of it.
            cues = [(x.pts / 1000, bytes(x).decode()) for x in subtitles.demux() if x.size]
        assert cues == [(pytest.approx(x.start), x.text.strip()) for x in reply.segments]


@pytest.mark.parametrize(
    "saving",
    [
        ("wav", "pcm_s24le", 96000, "stereo"),
        ("wav", "pcm_mulaw", 8000),
        ("flac", "flac", 44100, "stereo"),
        ("mp3", "mp3", 32000),
        ("ogg", "libopus", 48000),
        ("webm", "libopus", 48000),
        ("mp4", "aac", 44100),
    ],
    ids=str,
)
def test_sounds_as_people_save_them(server, sentences, saving):
    assert WORDS in transcribe(server, encoded(sentences[0], 22050, *saving)).text.lower()


def test_the_manuals_example(server, sentences, tmp_path):
    (tmp_path / "speech.wav").write_bytes(encoded(sentences[0]))
    (line,) = re.findall("^curl .*", (ROOT / "docs/speech.md").read_text(), re.M)
    command = line.replace("127.0.0.1:8000", server.http).split()
    subtitles = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert subtitles.startswith("1\n00:00:00,000 --> ") and WORDS in subtitles.lower()


def test_silence_is_marked(server):
    reply = transcribe(server, encoded(np.zeros(22050)), response_format="verbose_json")
    assert reply.segments[0].no_speech_prob > 0.6


def slow_wav(seconds):
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 1, 100, 0, "NONE", ""))
        sound.writeframes(bytes(100 * seconds))
    return file.getvalue()


@pytest.mark.parametrize(
    ("file", "options", "problem"),
    [
        (b"", {}, "file is empty or damaged"),
        (b"RIFF" + bytes(99), {}, "file is empty or damaged"),
        (b"ffconcat version 1.0\nfile other.wav\n", {}, "file is empty or damaged"),
        (slow_wav(0), {}, "file is empty or damaged"),
        (slow_wav(8000), {}, "lasts over 7200 s"),
        (slow_wav(1), {"language": "xx"}, "language is 'xx', but this model knows"),
        (slow_wav(1), {"temperature": -1}, "temperature must be"),
        (slow_wav(1), {"response_format": "diarized_json"}, "response_format is not valid"),
        (slow_wav(1), {"timestamp_granularities": ["word", "segment"]}, "cannot be word"),
        (slow_wav(1), {"keywords": ["a"]}, "keywords is not a known option"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_bad_requests(server, file, options, problem):
    with pytest.raises(openai.BadRequestError, match=problem):
        transcribe(server, file, **options)


def test_bad_forms_and_wrong_models(server, tiny_server):
    url, form = f"{server.url}/v1/audio/transcriptions", "multipart/form-data; boundary=x"
    for reply, problem in [
        (web.post(url, json={}), "multipart/form-data"),
        (web.post(url, files={"model": b"any"}), "file is required"),
        (web.post(url, content=b"--x\r\n", headers={"Content-Type": form}), "cannot be read"),
        (web.post(url, content=b"--x\r\n\r\nab", headers={"Content-Type": form}), "cannot be read"),
        (web.post(f"{server.url}/v1/completions", json={"prompt": "a"}), "takes speech"),
    ]:
        assert (reply.status_code, problem in reply.text) == (400, True), reply.text
    with pytest.raises(openai.BadRequestError, match="takes no speech"):
        transcribe(tiny_server, slow_wav(1))
