"""Anthropic's Messages API."""

from despina.api.anthropic.routes import api

__all__ = ["api"]
