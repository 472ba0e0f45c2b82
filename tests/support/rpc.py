"""A gRPC client that learns the protocol by reflection."""

import grpc
from google.protobuf import descriptor_pool, message_factory
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from tests.support.processes import DEADLINE

DIRECT = [("grpc.enable_http_proxy", 0)]


class Client:
    def __init__(self, address, service):
        self.channel = grpc.insecure_channel(address, DIRECT)
        self.database = ProtoReflectionDescriptorDatabase(self.channel)
        pool = descriptor_pool.DescriptorPool(self.database)
        self.service = pool.FindServiceByName(f"shardkeep.v1.{service}")

    def encode(self, method, **fields):
        kind = self.service.methods_by_name[method].input_type
        return message_factory.GetMessageClass(kind)(**fields).SerializeToString()

    def call(self, method, *requests, timeout=DEADLINE):
        """Sends bytes, and returns the call's status code and message."""
        call = self.channel.stream_stream(f"/{self.service.full_name}/{method}")
        try:
            list(call(iter(requests), timeout=timeout))
        except grpc.RpcError as error:
            return error.code(), error.details()
        return grpc.StatusCode.OK, ""

    def is_serving(self):
        health = health_pb2_grpc.HealthStub(self.channel)
        response = health.Check(health_pb2.HealthCheckRequest(), timeout=DEADLINE)
        return response.status == response.SERVING
