"""The routes for embeddings, scores and reranking, as vLLM has them."""
