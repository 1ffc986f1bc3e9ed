"""The OpenAI-compatible routes."""

from despina.api.openai.routes import add_routes

__all__ = ["add_routes"]
