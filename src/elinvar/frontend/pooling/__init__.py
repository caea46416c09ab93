"""Embedding and reranking: texts and pairs become requests, and their events become vectors and scores."""
