"""The OpenAI-compatible routes."""

from despina.api.openai.routes import api

__all__ = ["api"]
