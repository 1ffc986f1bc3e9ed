"""The status page, and the figures that it asks for."""

from despina.api.status.routes import add_routes

__all__ = ["add_routes"]
