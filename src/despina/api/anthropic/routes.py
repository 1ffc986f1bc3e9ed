"""/v1/messages, and counting its tokens."""

import asyncio
from functools import partial

from aiohttp import web

from despina.api.anthropic.errors import error_reply
from despina.api.anthropic.replies import MessageReply
from despina.api.anthropic.requests import FIELD_NAMES, MessagesRequest, read_request
from despina.api.bodies import json_reply
from despina.api.http_server import Api
from despina.api.llms.fields import read_fields
from despina.api.llms.models import Models
from despina.errors import naming_fields


def api(models: Models) -> Api:
    table = [
        web.post("/v1/messages", models.counted(partial(_create, models))),
        web.post("/v1/messages/count_tokens", partial(_count_tokens, models)),
    ]
    return Api(table, error_reply)


async def _create(models: Models, request: web.Request) -> web.StreamResponse:
    body = await read_fields(request, MessagesRequest)
    model = models.choose(body.get("model"))
    messages, options = await asyncio.to_thread(read_request, body)
    models.log_prompt(messages)
    with naming_fields(FIELD_NAMES):
        prompt, batch = await model.start_chat(messages, options)
    reply = MessageReply(model.name, len(prompt), streams=body.get("stream", False))
    return await reply.send(request, batch)


async def _count_tokens(models: Models, request: web.Request) -> web.Response:
    body = await read_fields(request, MessagesRequest)
    model = models.choose(body.get("model"))
    token_ids = await model.tokenize_chat(*await asyncio.to_thread(read_request, body))
    return json_reply({"input_tokens": len(token_ids)})
