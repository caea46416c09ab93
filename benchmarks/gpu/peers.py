"""The speed of Transformers' `generate`, and of vLLM in its default mode, by the method used for Elinvar."""

import importlib.util
import os
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch
import transformers

from benchmarks.gpu import engines
from benchmarks.gpu.ceilings import measure_ceilings
from benchmarks.gpu.run import Run
from benchmarks.gpu.sizes import Depth
from benchmarks.gpu.speed import measure_decode, measure_prefill

_WORKING_BYTES = 8 << 30
"""What Transformers needs beside its weights."""


def load_transformers(run: Run, depth: Depth) -> torch.nn.Module:
    """In bf16. Elinvar's engine stays loaded for later stages, if there is room for both."""
    folder = run.sizes.write_model(depth)
    needed = sum(file.stat().st_size for file in folder.iterdir()) + _WORKING_BYTES
    engines.free_unused_memory()
    if engines.DEVICE == "cuda" and torch.cuda.mem_get_info()[0] < needed:
        engines.release()
    # cuDNN's attention makes a new plan for every length, which would slow `generate` severalfold.
    torch.backends.cuda.enable_cudnn_sdp(False)
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(engines.DEVICE)


def measure_transformers(run: Run) -> None:
    measure_ceilings(run)
    network = load_transformers(run, "whole")
    network.generation_config.eos_token_id = None

    def generate(prompts: engines.Prompts, count: int) -> None:
        tokens = torch.tensor(prompts, device=engines.DEVICE)
        found = network.generate(tokens, do_sample=False, max_new_tokens=count).cpu()
        assert found.shape[1] == tokens.shape[1] + count

    name = f"Transformers {transformers.__version__}"
    for batch in run.sizes.decodes[:2]:
        measure_decode(run, name, generate, batch)
    measure_prefill(run, name, generate, run.sizes.prefills[0])


def measure_vllm(run: Run) -> None:
    if not importlib.util.find_spec("vllm"):
        run.say("vLLM is not installed")
        return
    engines.release()
    measure_ceilings(run)
    # Only the end of its process gives all of its memory back.
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        process.submit(_measure_vllm_here, run).result()


def _measure_vllm_here(run: Run) -> None:
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    import vllm

    name = f"vLLM {vllm.__version__}"
    started = time.perf_counter()
    llm = vllm.LLM(str(run.sizes.model("whole")), max_model_len=run.sizes.context, skip_tokenizer_init=True)
    run.say(f"Start-up: {time.perf_counter() - started:.1f} s ({name})")

    def generate(prompts: engines.Prompts, count: int) -> None:
        params = vllm.SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False)
        llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)

    for batch in run.sizes.decodes:
        measure_decode(run, name, generate, batch)
    for batch in run.sizes.prefills:
        measure_prefill(run, name, generate, batch)
