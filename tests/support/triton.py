"""Triton's and JetStream's real clients, briefly."""

import queue
from contextlib import contextmanager

import grpc
import numpy as np
import tritonclient.grpc
from jetstream.core.proto import jetstream_pb2, jetstream_pb2_grpc
from tritonclient.utils import np_to_triton_dtype

_DTYPES = {str: object, bool: bool, int: np.int32, float: np.float32}


def tensors(module=tritonclient.grpc, **values):
    """Arrays go as they are. A value or a list becomes one row of the type that Triton declares."""
    inputs = []
    for name, value in values.items():
        if not isinstance(value, np.ndarray):
            row = value if isinstance(value, list) else [value]
            value = np.array([row], np.uint64 if name.endswith("seed") else _DTYPES[type(row[0])])
        inputs.append(module.InferInput(name, list(value.shape), np_to_triton_dtype(value.dtype)))
        inputs[-1].set_data_from_numpy(value)
    return inputs


def infer(server, model="ensemble", **values):
    with tritonclient.grpc.InferenceServerClient(server.grpc_address) as client:
        return as_lists(client.infer(model, tensors(**values)))


def as_lists(result):
    arrays = {output.name: result.as_numpy(output.name) for output in result.get_response().outputs}
    return {name: [x.decode() for x in a] if a.dtype == object else a.tolist() for name, a in arrays.items()}


class Stream:
    def __init__(self, client):
        self.client = client
        self.arrived = queue.SimpleQueue()

    def send(self, request_id, model="ensemble", **values):
        self.client.async_stream_infer(model, tensors(**values), request_id=request_id)

    def next(self):
        """An error, or a response's outputs with its `id` and `final` flag."""
        result, error = self.arrived.get(timeout=120)
        if error:
            return {"error": error.message(), "final": True}
        response = result.get_response()
        return as_lists(result) | {
            "id": response.id,
            "final": response.parameters["triton_final_response"].bool_param,
        }

    def until_final(self, count=1):
        responses = []
        while sum(response["final"] for response in responses) < count:
            responses.append(self.next())
        return responses


@contextmanager
def streaming(server, headers=None):
    with tritonclient.grpc.InferenceServerClient(server.grpc_address) as client:
        stream = Stream(client)
        client.start_stream(lambda result, error: stream.arrived.put((result, error)), headers=headers)
        yield stream
        client.stop_stream(cancel_requests=True)


def decode(server, text=None, ids=None, max_tokens=10, metadata=None, extra=b""):
    """JetStream: each sample's text and ids. `extra` holds encoded fields that 0.2.2's stubs lack."""
    content = {"text_content": {"text": text}} if ids is None else {"token_content": {"token_ids": ids}}
    request = jetstream_pb2.DecodeRequest(max_tokens=max_tokens, **content)
    request.MergeFromString(extra)
    with grpc.insecure_channel(server.grpc_address) as channel:
        replies = jetstream_pb2_grpc.OrchestratorStub(channel).Decode(request, metadata=metadata)
        samples = zip(*(reply.stream_content.samples for reply in replies), strict=True)
        return [
            ("".join(p.text for p in parts), [token for p in parts for token in p.token_ids])
            for parts in samples
        ]
