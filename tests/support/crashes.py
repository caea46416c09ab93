"""Streams that are disturbed while they run."""

import threading
from concurrent.futures import ThreadPoolExecutor

COMMON = {"max_tokens": 400, "ignore_eos": True, "return_token_ids": True, "logprobs": 1}
BODIES = [
    COMMON | {"prompt": "one", "seed": 1, "n": 3, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
    COMMON | {"prompt": [7] * 100, "seed": 2, "echo": True, "stop": ["e1234", "the end"]},
    COMMON | {"prompt": "é", "seed": 3, "temperature": 0},
    COMMON | {"prompt": "two", "seed": 4, "top_p": 0.9},
]


def streams(server, disturb=None, bodies=BODIES):
    """Each choice's chunks. `disturb` is called once every stream has begun."""
    begun = threading.Barrier(len(bodies), action=disturb)

    def read(body):
        by_index = {}
        for count, chunk in enumerate(server.stream("/v1/completions", **body)):
            (choice,) = chunk["choices"]
            by_index.setdefault(choice["index"], []).append(choice)
            if count == 3:
                begun.wait(120)
        return by_index

    with ThreadPoolExecutor(len(bodies)) as pool:
        return list(pool.map(read, bodies))
