"""Streams an answer with Triton's own gRPC client: pip install "tritonclient[grpc]".

Start `elinvar serve` first.
"""

import queue

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype


def tensor(name: str, value: object, dtype: type) -> triton.InferInput:
    row = np.array([[value]], dtype)
    return triton.InferInput(name, row.shape, np_to_triton_dtype(row.dtype)).set_data_from_numpy(row)


inputs = [
    tensor("text_input", "A watch keeps time because", object),
    tensor("max_tokens", 40, np.int32),
    tensor("stream", True, bool),
]
arrived = queue.SimpleQueue()

with triton.InferenceServerClient("127.0.0.1:8001") as client:
    client.start_stream(lambda result, error: arrived.put((result, error)))
    client.async_stream_infer("ensemble", inputs)
    while True:
        result, error = arrived.get()
        if error:
            raise error
        print(result.as_numpy("text_output")[0].decode(), end="", flush=True)
        if result.get_response().parameters["triton_final_response"].bool_param:
            break
print()
