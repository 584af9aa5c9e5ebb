"""Provides the chat templates that TRL installs, each on a byte-level tokenizer that has its tags as added tokens."""

import importlib.util
import json
import re
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from orchestrator.data.formats.row import Row
from orchestrator.data.prepared.summary import decode_example
from orchestrator.data.tokenizing.encoder import Encoder
from orchestrator.data.tokenizing.tokenizer import ModelTokenizer
from orchestrator.recipe.schema import DataSource

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
_TAG = re.compile(r"<[|\uff5c/]?[\w\u2581]+[|\uff5c]?>|\[/?[A-Z_]{4,}\]")


class RealTemplate:
    def __init__(self, name):
        self.source = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
        symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
        backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        backend.add_special_tokens(sorted({*TOKENS.values(), *_TAG.findall(self.source)}))
        config = json.dumps(TOKENS | {"chat_template": self.source})
        files = {"tokenizer.json": backend.to_str().encode(), "tokenizer_config.json": config.encode()}
        self.tokenizer = ModelTokenizer(name, files)
        self._encoder = Encoder(self.tokenizer, 100_000)

    def trained_answers(self, row):
        """Encodes a row, and returns its answers, the number of examples and the tally.

        Each answer is a pair of all the text before it in its example, and its own text.
        """
        chunk = self._encoder.rows([Row("rows.jsonl:1", row)], DataSource(path="rows.jsonl"))
        answers = []
        for flagged_tokens in chunk.examples():
            before = ""
            for text, trained in decode_example(flagged_tokens, self.tokenizer):
                answers += [(before, text)] if trained else []
                before += text
        return answers, len(chunk.lengths), chunk.tally

    def stops(self, tally):
        return {self.tokenizer.backend.id_to_token(token) for token in tally.stop_tokens}
