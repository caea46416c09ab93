"""The NVIDIA back end: PyTorch holds the memory, and the kernels are in the Triton language."""
