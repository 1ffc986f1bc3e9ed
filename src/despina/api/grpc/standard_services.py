"""gRPC's own services: health checks for probes, and reflection for tools such as grpcurl."""

from collections.abc import Callable

from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from despina.api.grpc.calls import Call, Method
from despina.api.kserve.grpc_parsing import parsed
from despina.errors import NotFound

HEALTH_CHECK = f"/{health.SERVICE_NAME}/Check".encode()
_REFLECTION = f"/{reflection.SERVICE_NAME}/ServerReflectionInfo".encode()


def methods(service: str, is_ready: Callable[[], bool]) -> dict[bytes, Method]:
    servicer = reflection.ReflectionServicer(
        [service, health.SERVICE_NAME, reflection.SERVICE_NAME]
    )

    async def check(call: Call) -> None:
        if parsed(health_pb2.HealthCheckRequest, await call.read()).service not in ("", service):
            raise NotFound(f"Name the service {service}, or none.")
        status = "SERVING" if is_ready() else "NOT_SERVING"
        call.send(health_pb2.HealthCheckResponse(status=status).SerializeToString())

    async def reflect(call: Call) -> None:
        while (data := await call.read()) is not None:
            request = parsed(reflection_pb2.ServerReflectionRequest, data)
            call.send(next(servicer.ServerReflectionInfo([request], None)).SerializeToString())

    return {HEALTH_CHECK: check, _REFLECTION: reflect}
