"""The stored form of prepared data: shards of packed sequences, with their index.

`build.py` writes the shards, using `packing.py`. `shards.py` defines their format, and `reader.py` reads them on a
worker.
"""
