"""An HTTP/1.1 server on httptools' parser, with no more than the routes need."""

from despina.api.http.connection import serve_http
from despina.api.http.messages import JSON, EventStream, Reply, Request, Response, problem
from despina.api.http.router import Route, Router

__all__ = [
    "JSON",
    "EventStream",
    "Reply",
    "Request",
    "Response",
    "Route",
    "Router",
    "problem",
    "serve_http",
]
