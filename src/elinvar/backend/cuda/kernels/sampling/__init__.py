"""Sampling, with the steps, the ties and the noise of csrc/runtime/sampler.cpp.

`scan_chunks` reads each row once, a chunk to a program, and `join_chunks` joins what those found. That
serves a request without filters or top log-probabilities. For the others, the scan leaves the maximum of
each group of tokens, so that `apply_filters` and `gather_top` need read only the groups that can matter.
"""
