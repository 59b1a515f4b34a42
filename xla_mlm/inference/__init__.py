"""Fill-mask, scoring and embeddings."""
