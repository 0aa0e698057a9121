"""A vLLM worker that samples with gpusample."""
