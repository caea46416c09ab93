"""Runs in OpenVINO's environment: reads a batch on each line, and prints the seconds that it took."""

import json
import sys
import time

import numpy as np
import openvino
import openvino_genai


def main(folder: str, properties: str) -> None:
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.cache_size = 1
    scheduler.max_num_batched_tokens = 512
    pipeline = openvino_genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", json.loads(properties))
    for line in sys.stdin:
        prompts, output_tokens = json.loads(line)
        settings = openvino_genai.GenerationConfig(max_new_tokens=output_tokens, ignore_eos=True)
        tensors = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
        started = time.perf_counter()
        results = pipeline.generate(tensors, [settings] * len(prompts))
        seconds = time.perf_counter() - started
        assert all(len(result.m_generation_ids[0]) == output_tokens for result in results)
        print(seconds, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
