"""Translation by a language model behind an OpenAI-compatible HTTP server."""
