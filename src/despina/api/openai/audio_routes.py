"""OpenAI's transcriptions and translations."""

import html
import math
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from aiohttp import web

from despina.api.bodies import encode_json, event_stream, json_reply, read_form
from despina.api.llms.models import Models
from despina.api.openai.errors import error_body
from despina.errors import DespinaError, InvalidRequest
from despina.repository.completions import current_completion
from despina.text.options import SpeechOptions, checked

if TYPE_CHECKING:
    from despina.text.speech.transcriber import Segment, Task, Transcript


class AudioRequest(SpeechOptions, total=False):
    model: str
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"]
    timestamp_granularities: Literal["segment"]
    stream: bool


def routes(models: Models) -> list[web.RouteDef]:
    tasks: dict[str, Task] = {"transcriptions": "transcribe", "translations": "translate"}
    return [
        web.post(f"/v1/audio/{name}", models.counted(partial(_listen, models, task)))
        for name, task in tasks.items()
    ]


async def _listen(models: Models, task: "Task", request: web.Request) -> web.StreamResponse:
    parts = await read_form(request)
    if (file := dict(parts).get("file")) is None:
        raise InvalidRequest("is required.", param="file")
    texts = [(k.removesuffix("[]"), v.decode(errors="replace")) for k, v in parts if k != "file"]
    if ("timestamp_granularities", "word") in texts:
        raise InvalidRequest("cannot be word. Ask for segment.", param="timestamp_granularities")
    body = checked({name: text for name, text in texts if text}, AudioRequest)
    _, llm = models.choose(body.get("model"))
    if not llm.speech:
        raise InvalidRequest("This model takes no speech. Serve Whisper for this route.")
    form = body.get("response_format", "json")
    transcript = await llm.speech.start(
        file, task, body, timed=form not in ("json", "text"), detailed=form == "verbose_json"
    )
    if body.get("stream"):
        return await _streamed(request, transcript)
    segments = [each async for each in transcript.segments]
    if form in ("srt", "vtt"):
        return web.Response(text=_subtitles(segments, form))
    text = "".join(each.text for each in segments).strip()
    if form == "text":
        return web.Response(text=f"{text}\n")
    usage = {"type": "duration", "seconds": math.ceil(transcript.duration_s)}
    reply: dict[str, Any] = {"text": text, "usage": usage}
    if form == "verbose_json":
        language = transcript.language if task == "transcribe" else "english"
        reply |= {"task": task, "language": language, "duration": transcript.duration_s}
        reply["segments"] = segments
    return json_reply(reply)


async def _streamed(request: web.Request, transcript: "Transcript") -> web.StreamResponse:
    stream, texts = event_stream(), list[str]()
    await stream.prepare(request)
    try:
        async for segment in transcript.segments:
            texts.append(segment.text if texts else segment.text.lstrip())
            await stream.write(_event({"type": "transcript.text.delta", "delta": texts[-1]}))
        await stream.write_eof(_event({"type": "transcript.text.done", "text": "".join(texts)}))
    except DespinaError as error:
        current_completion().failed = True
        await stream.write_eof(_event(error_body(error)))
    return stream


def _event(body: Any) -> bytes:
    return b"data: %b\n\n" % encode_json(body)


def _subtitles(segments: "list[Segment]", form: str) -> str:
    def clock(seconds: float) -> str:
        minutes, ms = divmod(round(seconds * 1000), 60_000)
        mark = "," if form == "srt" else "."
        return f"{minutes // 60:02}:{minutes % 60:02}:{ms // 1000:02}{mark}{ms % 1000:03}"

    cues = ["WEBVTT"] if form == "vtt" else []
    for number, each in enumerate(segments, 1):
        line = " ".join(each.text.replace("-->", "->").split())
        line = html.escape(line, quote=False) if form == "vtt" else line
        cues.append(f"{number}\n{clock(each.start)} --> {clock(each.end)}\n{line}")
    return "".join(f"{cue}\n\n" for cue in cues)
