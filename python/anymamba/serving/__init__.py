"""The operators with vLLM's signatures: packed batches, and states in paged pools."""
