"""The parts of vLLM's configuration that trainers read, as they hold for Elinvar."""

from elinvar.frontend.updates.catalog import MAX_ADAPTERS, MAX_LORA_RANK
from elinvar.server.serializing import Json
from elinvar.server.service import Service
from elinvar.version import VERSION


def server_info(service: Service) -> Json:
    options = service.engine.options
    info = service.engine.catalog.weights.info
    has_adapters = options.device != "cuda"
    config = {
        "model_config": {
            "model": service.name,
            "max_model_len": info.max_model_len,
            # Of activations and sums. Weights are widened, or quantized by the recipe.
            "dtype": "torch.float32",
            "quantization": info.weights if info.is_quantized else None,
            "logprobs_mode": options.logprobs_mode.removesuffix("_logprobs") + "_logprobs",
            "return_sampling_mask": False,
        },
        "lora_config": {"max_lora_rank": MAX_LORA_RANK, "max_loras": MAX_ADAPTERS} if has_adapters else None,
        "parallel_config": {
            "tensor_parallel_size": options.tensor_parallel_size,
            "pipeline_parallel_size": options.pipeline_parallel_size,
            # Above 1, TRL takes an adapter to reach only one replica. Here it reaches all.
            "data_parallel_size": 1,
        },
        "scheduler_config": {"max_num_seqs": options.max_num_seqs},
        "weight_transfer_config": None,
    }
    own = {"version": VERSION, "system_fingerprint": service.fingerprint, "replicas": options.replicas}
    return {"vllm_config": config, "elinvar": own}
