"""Protocol buffer messages, in a pool of their own.

Clients such as tritonclient define the same names in protobuf's default pool, where a second
definition would fail. scripts/compile-protos writes descriptors.binpb from the .proto files.
"""

from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from elinvar.server.errors import ApiError

POOL = descriptor_pool.DescriptorPool()
for _file in descriptor_pb2.FileDescriptorSet.FromString(
    (files(__name__) / "descriptors.binpb").read_bytes()
).file:
    POOL.AddSerializedFile(_file.SerializeToString())


def message_class(descriptor: Any) -> Any:
    return message_factory.GetMessageClass(descriptor)


def decode(kind: Any, data: bytes | bytearray) -> Any:
    """A message of the class `kind`."""
    try:
        return kind.FromString(bytes(data))
    except DecodeError as error:  # It raises this for a lack of memory too.
        raise ApiError(400, f"the request is not a valid message, or has too many parts: {error}") from None
