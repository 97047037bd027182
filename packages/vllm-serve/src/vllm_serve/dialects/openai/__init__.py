"""OpenAI's chat, completions and embeddings, and upstream's additions to them."""
