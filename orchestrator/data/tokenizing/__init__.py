"""Turn rows into examples: token ids, and which of them are trained.

`tokenizer.py` loads the model's tokenizer, and `encoder.py` applies it to a batch of rows, which gives a `Chunk`.
`stream.py` does that for whole files, on every core.
"""
