"""Training data: read, recognised, templated, tokenized and packed on the laptop; read back by workers."""
