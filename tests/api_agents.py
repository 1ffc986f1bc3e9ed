"""One small agent for each API, on its real client. They keep history as real programs do."""

import json
from typing import NamedTuple

from clients import anthropic_client, openai_client

SYSTEM = "Be brief."
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "get_weather", "description": "Now.", "parameters": CITY}


class Turn(NamedTuple):
    reasoning: str
    text: str
    calls: list  # Each one's name and arguments.
    ending: str  # stop, length or tool_calls.
    tokens: tuple  # Of the prompt, of those cached, of the output, and of its reasoning.


def _loaded(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return {}


class ChatAgent:
    def __init__(self, server, streams):
        self._api, self._streams = openai_client(server).chat.completions, streams
        self._history, self._call_ids = [{"role": "system", "content": SYSTEM}], []

    def ask(self, text, **options):
        self._history.append({"role": "user", "content": text})
        return self._run(**options)

    def answer(self, results, **options):
        for call_id, text in zip(self._call_ids, results, strict=True):
            self._history.append({"role": "tool", "tool_call_id": call_id, "content": text})
        return self._run(**options)

    def _run(self, max_tokens=300, forced=False, schema=None, **extra):
        fields = {"model": "any", "messages": self._history, "max_tokens": max_tokens}
        fields |= {"tools": [{"type": "function", "function": WEATHER}], "extra_body": extra}
        if forced:
            fields["tool_choice"] = {"type": "function", "function": {"name": WEATHER["name"]}}
        if schema:
            named = {"name": "x", "schema": schema, "strict": True}
            fields["response_format"] = {"type": "json_schema", "json_schema": named}
        if self._streams:
            from openai.lib.streaming.chat import ChatCompletionStreamState

            state, usage = ChatCompletionStreamState(), {"include_usage": True}
            for chunk in self._api.create(**fields, stream=True, stream_options=usage):
                state.handle_chunk(chunk)
            reply = state.current_completion_snapshot
        else:
            reply = self._api.create(**fields)
        (choice,), usage = reply.choices, reply.usage
        message, calls = choice.message, choice.message.tool_calls or []
        self._history.append(message)
        self._call_ids = [each.id for each in calls]
        return Turn(
            getattr(message, "reasoning_content", ""),
            message.content or "",
            [(each.function.name, _loaded(each.function.arguments)) for each in calls],
            choice.finish_reason,
            (
                *(usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens),
                *(usage.completion_tokens, usage.completion_tokens_details.reasoning_tokens),
            ),
        )


class ResponsesAgent:
    """It sends the whole conversation each time."""

    def __init__(self, server, streams):
        self._api, self._streams, self._items = openai_client(server).responses, streams, []
        self._reply = None

    def ask(self, text, **options):
        parts = [{"type": "input_text", "text": text}]
        return self._run([{"role": "user", "content": parts}], **options)

    def answer(self, results, **options):
        calls = [each for each in self._reply.output if each.type == "function_call"]
        outputs = [
            {"type": "function_call_output", "call_id": call.call_id, "output": text}
            for call, text in zip(calls, results, strict=True)
        ]
        return self._run(outputs, **options)

    def history(self, items):
        self._items += [*(self._reply.output if self._reply else ()), *items]
        return {"input": self._items, "store": False}

    def _run(self, items, max_tokens=300, forced=False, schema=None, **extra):
        fields = {"model": "any", "instructions": SYSTEM, "max_output_tokens": max_tokens}
        fields |= {"tools": [{"type": "function", **WEATHER}], "extra_body": extra}
        fields |= self.history(items)
        if forced:
            fields["tool_choice"] = {"type": "function", "name": WEATHER["name"]}
        if schema:
            fields["text"] = {"format": {"type": "json_schema", "name": "x", "schema": schema}}
        if self._streams:
            with self._api.stream(**fields) as events:
                reply = list(events)[-1].response
        else:
            reply = self._api.create(**fields)
        self._reply, usage = reply, reply.usage
        calls = [(x.name, _loaded(x.arguments)) for x in reply.output if x.type == "function_call"]
        return Turn(
            "".join(x.content[0].text for x in reply.output if x.type == "reasoning"),
            reply.output_text,
            calls,
            "length" if reply.status == "incomplete" else "tool_calls" if calls else "stop",
            (
                *(usage.input_tokens, usage.input_tokens_details.cached_tokens),
                *(usage.output_tokens, usage.output_tokens_details.reasoning_tokens),
            ),
        )


class StoredResponsesAgent(ResponsesAgent):
    def history(self, items):
        return {"input": items} | ({"previous_response_id": self._reply.id} if self._reply else {})


class ReferringResponsesAgent(ResponsesAgent):
    def history(self, items):
        output = self._reply.output if self._reply else ()
        self._items += [*({"type": "item_reference", "id": each.id} for each in output), *items]
        return {"input": self._items}


class MessagesAgent:
    def __init__(self, server, streams):
        self._api, self._streams, self._history = anthropic_client(server).messages, streams, []

    def ask(self, text, **options):
        return self._run(text, **options)

    def answer(self, results, **options):
        calls = [each for each in self._history[-1]["content"] if each.type == "tool_use"]
        blocks = [
            {"type": "tool_result", "tool_use_id": call.id, "content": text}
            for call, text in zip(calls, results, strict=True)
        ]
        return self._run(blocks, **options)

    def _run(self, content, max_tokens=300, forced=False, schema=None, **extra):
        self._history.append({"role": "user", "content": content})
        cached = {"cache_control": {"type": "ephemeral"}}
        tool = {"name": WEATHER["name"], "description": "Now.", "input_schema": CITY, **cached}
        fields = {"model": "any", "messages": self._history, "max_tokens": max_tokens}
        fields |= {"system": [{"type": "text", "text": SYSTEM, **cached}], "tools": [tool]}
        if forced:
            fields["tool_choice"] = {"type": "tool", "name": WEATHER["name"]}
        if schema:
            fields["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        if self._streams:
            with self._api.stream(**fields, extra_body=extra) as events:
                reply = events.get_final_message()
        else:
            reply = self._api.create(**fields, extra_body=extra)
        self._history.append({"role": "assistant", "content": reply.content})
        usage, cached_tokens = reply.usage, reply.usage.cache_read_input_tokens
        endings = {"end_turn": "stop", "max_tokens": "length", "tool_use": "tool_calls"}
        return Turn(
            "".join(each.thinking for each in reply.content if each.type == "thinking"),
            "".join(each.text for each in reply.content if each.type == "text"),
            [(each.name, each.input) for each in reply.content if each.type == "tool_use"],
            endings[reply.stop_reason],
            (
                *(usage.input_tokens + cached_tokens, cached_tokens),
                *(usage.output_tokens, usage.output_tokens_details.thinking_tokens),
            ),
        )


AGENTS = [ChatAgent, ResponsesAgent, StoredResponsesAgent, ReferringResponsesAgent, MessagesAgent]
