"""Embedding and reranking, one file a protocol. Each has its bodies, its readers and its replies."""
