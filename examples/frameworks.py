#!/usr/bin/env python3
"""Check a running server with LangChain, LiteLLM, Pydantic AI and the OpenAI Agents SDK.

    pip install langchain-openai litellm 'pydantic-ai-slim[openai]' openai-agents
    python examples/frameworks.py http://127.0.0.1:8000

Each framework streams a tool loop, and then asks for a structured answer. The model must be one
that calls tools by itself, such as Qwen3. A server's key is read from DESPINA_API_KEY.
"""

import argparse
import asyncio
import json
import os
from typing import Literal

import openai
from pydantic import BaseModel

KEY = os.environ.get("DESPINA_API_KEY", "none")
QUESTION = "What is the temperature in Oslo? Use your tool."
CAPITAL = "What is the capital of Norway?"
MAX_TURNS = 4


class Place(BaseModel):
    city: Literal["Paris", "Oslo", "Rome"]


def get_temperature(city: str) -> str:
    """Get the temperature in a city."""
    return f"It is 17 degrees in {city}."


async def langchain(url: str, model: str) -> tuple[str, Place]:
    from langchain_core.messages import HumanMessage
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(base_url=url, api_key=KEY, model=model, stream_usage=True)
    thermometer, messages = tool(get_temperature), [HumanMessage(QUESTION)]
    for _ in range(MAX_TURNS):
        first, *rest = chat.bind_tools([thermometer]).stream(messages)
        if not (reply := first + rest).tool_calls:
            break
        messages += [reply, *map(thermometer.invoke, reply.tool_calls)]
    return reply.content, chat.with_structured_output(Place).invoke(CAPITAL)


async def litellm(url: str, model: str) -> tuple[str, Place]:
    os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # Or it downloads a price list.
    import litellm

    server = {"model": f"openai/{model}", "api_base": url, "api_key": KEY}
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_temperature", "description": get_temperature.__doc__}
    tools = [{"type": "function", "function": function | {"parameters": schema}}]
    messages = [{"role": "user", "content": QUESTION}]
    for _ in range(MAX_TURNS):
        chunks = list(litellm.completion(**server, messages=messages, tools=tools, stream=True))
        messages.append(reply := litellm.stream_chunk_builder(chunks).choices[0].message)
        if not reply.tool_calls:
            break
        for call in reply.tool_calls:
            result = get_temperature(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    asked = [{"role": "user", "content": CAPITAL}]
    place = litellm.completion(**server, messages=asked, response_format=Place).choices[0].message
    return reply.content, Place.model_validate_json(place.content)


async def pydantic_ai(url: str, model: str) -> tuple[str, Place]:
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    async def read(_, events) -> None:  # With a handler, the agent streams.
        async for _ in events:
            pass

    served = OpenAIChatModel(model, provider=OpenAIProvider(base_url=url, api_key=KEY))
    answer = await Agent(served, tools=[get_temperature]).run(QUESTION, event_stream_handler=read)
    return answer.output, (await Agent(served, output_type=Place).run(CAPITAL)).output


async def openai_agents(url: str, model: str) -> tuple[str, Place]:
    import agents

    agents.set_tracing_disabled(True)  # Or it sends traces to OpenAI.
    served = agents.OpenAIResponsesModel(model, openai.AsyncOpenAI(base_url=url, api_key=KEY))
    agent = agents.Agent("weather", model=served, tools=[agents.function_tool(get_temperature)])
    run = agents.Runner.run_streamed(agent, QUESTION, max_turns=MAX_TURNS)
    async for _ in run.stream_events():
        pass
    place = await agents.Runner.run(agents.Agent("atlas", model=served, output_type=Place), CAPITAL)
    return run.final_output, place.final_output


async def main(url: str) -> int:
    model = openai.OpenAI(base_url=url, api_key=KEY).models.list().data[0].id
    failures = 0
    for framework in langchain, litellm, pydantic_ai, openai_agents:
        try:
            answer, place = await framework(url, model)
            is_right, detail = "17" in answer, f"{answer!r}, {place!r}"
        except Exception as error:
            is_right, detail = False, repr(error)
        failures += not is_right
        print(f"{'ok' if is_right else 'FAILED':6} {framework.__name__}: {detail}")
    return failures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("url", nargs="?", default="http://127.0.0.1:8000")
    url = parser.parse_args().url.rstrip("/").removesuffix("/v1")
    raise SystemExit(asyncio.run(main(f"{url}/v1")))
