"""The status page, and the figures that it asks for."""

from despina.api.status.routes import apis

__all__ = ["apis"]
