"""/v1/responses, and the responses that it has stored."""

import asyncio
from typing import Any

from aiohttp import web

from despina.api.bodies import json_reply
from despina.api.llms.fields import read_fields
from despina.api.llms.models import Models
from despina.api.openai.responses import requests
from despina.api.openai.responses.replies import ResponseReply
from despina.api.openai.responses.requests import ResponsesRequest, read_items
from despina.api.openai.responses.store import Store
from despina.errors import naming_fields
from despina.text.chat.conversation import Message, check_length


def routes(models: Models) -> list[web.RouteDef]:
    handlers = _Routes(models)
    return [
        web.post("/v1/responses", models.counted(handlers.create)),
        web.get("/v1/responses/{id}", handlers.retrieve),
        web.delete("/v1/responses/{id}", handlers.delete),
    ]


class _Routes:
    def __init__(self, models: Models) -> None:
        self._models, self._store = models, Store()

    async def create(self, request: web.Request) -> web.StreamResponse:
        body = await read_fields(request, ResponsesRequest)
        model, options = self._models.choose(body.get("model")), requests.read_options(body)
        conversation = await self._conversation(body)
        # Instructions hold for one response, so they are not stored with the conversation.
        system = [Message("system", text)] if (text := body.get("instructions")) else []
        self._models.log_prompt(messages := system + conversation)
        with naming_fields(requests.FIELD_NAMES):
            prompt, batch = await model.start_chat(messages, options, requests.logprobs_of(body))

        def store(response: dict[str, Any]) -> None:
            if response["store"]:
                self._store.put(response, conversation + read_items(response["output"]))

        return await ResponseReply(body, model, len(prompt), store).send(request, batch)

    async def retrieve(self, request: web.Request) -> web.Response:
        return json_reply(self._store.response(request.match_info["id"]))

    async def delete(self, request: web.Request) -> web.Response:
        self._store.delete(response_id := request.match_info["id"])
        return json_reply({"id": response_id, "object": "response", "deleted": True})

    async def _conversation(self, body: ResponsesRequest) -> list[Message]:
        previous, given = body.get("previous_response_id"), body.get("input", [])
        earlier = self._store.conversation(previous) if previous else []
        if isinstance(given, str):
            return [*earlier, Message("user", given)]
        check_length(len(earlier) + len(given), "input")
        items = []
        for item in given:
            if isinstance(item, dict) and item.get("type") == "item_reference":
                await asyncio.sleep(0)
                item = self._store.item(str(item.get("id")))
            items.append(item)
        return earlier + await asyncio.to_thread(read_items, items)
