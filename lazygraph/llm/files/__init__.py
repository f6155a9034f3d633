"""Reading a model from a Hugging Face folder or a GGUF file."""
