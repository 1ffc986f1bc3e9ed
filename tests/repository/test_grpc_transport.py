"""The gRPC server's own HTTP/2, against grpcio's client and against frames made by hand."""

import random
import socket
import struct
import time

import grpc
import hpack
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from repositories import copy_conformance_models
from servers import running_server
from tritonclient.grpc import service_pb2, service_pb2_grpc

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, SETTINGS, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = 0, 1, 4, 6, 7, 8, 9
SERVICE = "inference.GRPCInferenceService"
RESET, ENHANCE_YOUR_CALM = 3, 11
GRPC = "content-type", "application/grpc"
LIVE = service_pb2.ServerLiveRequest()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    copy_conformance_models(root, "affine", "sleeper")
    with running_server(root) as running:
        yield running
        assert "Traceback" not in running.output()


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.grpc, [("grpc.max_receive_message_length", -1)]) as opened:
        yield opened
        assert service_pb2_grpc.GRPCInferenceServiceStub(opened).ServerLive(LIVE).live


@pytest.fixture
def stub(channel):
    return service_pb2_grpc.GRPCInferenceServiceStub(channel)


def request(model, name, values):
    tensor = {"name": name, "datatype": "INT32", "shape": [len(values)]}
    raw = np.array(values, np.int32).tobytes()
    return service_pb2.ModelInferRequest(
        model_name=model, inputs=[tensor], raw_input_contents=[raw]
    )


def failure(call, *args, **options):
    with pytest.raises(grpc.RpcError) as caught:
        call(*args, **options)
    return caught.value.code().name, caught.value.details()


def frame(kind, flags, stream, payload=b""):
    return struct.pack(">IBI", len(payload) << 8 | kind, flags, stream) + payload


def frames(connection):
    with connection.makefile("rb") as incoming:
        while head := incoming.read(9):
            word, flags, _ = struct.unpack(">IBI", head)
            yield word & 255, flags, incoming.read(word >> 8)


def connect(server):
    host, port = server.grpc.split(":")
    return socket.create_connection((host, int(port)), timeout=10)


def header_block(method, *more):
    path = f"/inference.GRPCInferenceService/{method}"
    return hpack.Encoder().encode(
        [(":method", "POST"), (":scheme", "http"), (":path", path), GRPC, *more]
    )


def message(protobuf):
    return struct.pack(">BI", 0, protobuf.ByteSize()) + protobuf.SerializeToString()


def test_messages_larger_than_any_window(stub):
    values = np.arange(2**23 + 5, dtype=np.int32)
    calls = [stub.ModelInfer.future(request("affine", "X", values)) for _ in range(3)]
    assert all(call.result().raw_output_contents[0] == (2 * values).tobytes() for call in calls)


def test_thousands_of_calls_at_once_with_changing_headers(stub):
    calls = [
        stub.ModelInfer.future(request("affine", "X", [n]), metadata=[("tag", "x" * (n % 3 * 900))])
        for n in range(3000)
    ]
    answers = [np.frombuffer(call.result().raw_output_contents[0], np.int32)[0] for call in calls]
    assert answers == list(range(0, 6000, 2))


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_compressed_messages(stub, compression):
    reply = stub.ModelInfer(request("affine", "X", [1] * 9000), compression=compression)
    assert reply.raw_output_contents[0] == np.full(9000, 2, np.int32).tobytes()


def test_statuses(channel, stub):
    assert failure(stub.ModelInfer, request("sleeper", "MS", [900]), 0.1)[0] == "DEADLINE_EXCEEDED"
    assert failure(stub.TraceSetting, service_pb2.TraceSettingRequest())[0] == "UNIMPLEMENTED"
    junk = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
    assert failure(junk, b"\xff\xff") == (
        "INVALID_ARGUMENT",
        "This method takes a ModelInferRequest.",
    )
    code, details = failure(stub.ModelInfer, request("100% 聪明\n", "X", [1]))
    assert code == "NOT_FOUND" and "100% 聪明" in details


def test_the_standard_health_check(channel):
    check = health_pb2_grpc.HealthStub(channel).Check
    for service in ("", SERVICE):
        reply = check(health_pb2.HealthCheckRequest(service=service))
        assert reply.status == reply.SERVING
    assert failure(check, health_pb2.HealthCheckRequest(service="other"))[0] == "NOT_FOUND"


def test_reflection_describes_the_service(channel):
    database = ProtoReflectionDescriptorDatabase(channel)
    assert {SERVICE, "grpc.health.v1.Health"} <= set(database.get_services())
    (service,) = database.FindFileContainingSymbol(SERVICE).service
    assert "ModelStreamInfer" in [method.name for method in service.method]


@pytest.mark.parametrize(
    ("sent", "code"),
    [
        (
            frame(HEADERS, 4, 1, header_block("ModelInfer"))
            + frame(RESET, 0, 1, bytes(4)) * (2**16 + 1),
            ENHANCE_YOUR_CALM,
        ),
        (frame(HEADERS, 0, 1) + frame(CONTINUATION, 0, 1) * 16, ENHANCE_YOUR_CALM),
        (frame(HEADERS, 4, 1, header_block("ModelInfer", (":path", "/"))), 1),
        (frame(DATA, 0, 1), 1),
        (frame(WINDOW_UPDATE, 0, 0, b"\x7f\xff\xff\xff"), 3),
        (frame(PING, 0, 0), 6),
    ],
    ids=["resets", "header frames", "two paths", "idle stream", "window", "size"],
)
def test_a_connection_that_breaks_a_rule_is_told_which(server, sent, code):
    with connect(server) as connection:
        connection.sendall(PREFACE + sent)
        goaway = next(payload for kind, _, payload in frames(connection) if kind == GOAWAY)
    assert int.from_bytes(goaway[4:]) == code


def test_padding_continuations_and_a_tiny_window(server):
    block, body = header_block("ModelInfer"), message(request("affine", "X", range(100)))
    sent = [
        PREFACE,
        frame(SETTINGS, 0, 0, struct.pack(">HI", 4, 10)),
        frame(HEADERS, 8 | 32, 1, b"\x02" + bytes(5) + block[:7] + bytes(2)),
        frame(CONTINUATION, 4, 1, block[7:]),
        frame(DATA, 8, 1, b"\x03" + body[:3] + bytes(3)),
        frame(DATA, 1, 1, body[3:]),
    ]
    received, allowed = b"", 10
    with connect(server) as connection:
        for byte in b"".join(sent):
            connection.send(bytes([byte]))
        for kind, flags, payload in frames(connection):
            if kind == DATA:
                received += payload
                assert len(received) <= allowed
                connection.sendall(frame(WINDOW_UPDATE, 0, 1, struct.pack(">I", len(payload))))
                allowed += len(payload)
            elif kind == HEADERS and flags & 1:
                assert hpack.Decoder().decode(payload) == [("grpc-status", "0")]
                break
    reply = service_pb2.ModelInferResponse.FromString(received[5:])
    assert reply.raw_output_contents[0] == np.arange(0, 200, 2, dtype=np.int32).tobytes()


def test_the_server_keeps_a_deadline_itself(server):
    block = header_block("ModelStreamInfer", ("grpc-timeout", "50m"))
    with connect(server) as connection:
        connection.sendall(PREFACE + frame(HEADERS, 4, 1, block))
        trailers = next(payload for kind, _, payload in frames(connection) if kind == HEADERS)
    assert dict(hpack.Decoder().decode(trailers))["grpc-status"] == "4"


def test_another_protocol_is_sent_away(server):
    with connect(server) as connection:
        connection.sendall(b"GET /v2 HTTP/1.1\r\n\r\n")
        assert [kind for kind, _, _ in frames(connection)][-1] == GOAWAY


def test_damaged_conversations_harm_nobody(server, stub):
    generator = random.Random(0)
    sound = frame(SETTINGS, 0, 0, struct.pack(">HI", 5, 20000)) + frame(PING, 0, 0, bytes(8))
    sound += frame(HEADERS, 4, 1, header_block("ModelStreamInfer"))
    sound += frame(DATA, 1, 1, message(request("affine", "X", [1])))
    sound += frame(WINDOW_UPDATE, 0, 1, struct.pack(">I", 9))
    for _ in range(1500):
        damaged = bytearray(sound)
        for _ in range(generator.randint(1, 3)):
            damaged[generator.randrange(len(damaged))] = generator.choice([0, 1, 9, 128, 255])
        with connect(server) as connection:
            connection.sendall(PREFACE + damaged)
            connection.recv(9)
    time.sleep(0.2)
    assert "Traceback" not in server.output()
