"""What a GGUF file says about its model: the header, the config and the tokenizer. No weights are read."""
