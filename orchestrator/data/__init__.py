"""Turn a recipe's source files into the shards of packed tokens that a worker trains on.

The data takes this way:

1. `sources.py` finds the files, and `formats/` reads each file as rows.
2. `rows/` parses a row as plain text, a conversation or token ids.
3. `chat/` renders a conversation with the model's chat template.
4. `tokenizing/` turns that text into examples: token ids, and which of them are trained.
5. `prepared/` packs the examples into sequences, writes the shards, and reads them back on the worker.

`preparation.py` runs these steps on the user's computer and caches the result. `remote.py` runs them on a rented
machine. `measurement.py` measures the data beforehand, and `tally.py` counts what happened to the rows.
"""
