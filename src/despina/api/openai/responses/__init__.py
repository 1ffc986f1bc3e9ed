"""OpenAI's Responses API."""

from despina.api.openai.responses.routes import routes

__all__ = ["routes"]
