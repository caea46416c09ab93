"""KServe v2 as Triton speaks it, with the models of its TensorRT-LLM back end."""
