"""Folders whose weights are quantized already: AWQ, GPTQ, compressed-tensors and FP8."""
