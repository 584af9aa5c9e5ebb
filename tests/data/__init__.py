"""Tests how data is read, tokenized, packed and stored."""
