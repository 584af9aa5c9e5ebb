"""Provides sample rows, and a workspace that prepares data as `launch` does and reads it back as a worker does."""

import json
import shutil

import numpy as np
from tokenizers import Tokenizer

from orchestrator.data.preparation import prepare, upload
from orchestrator.data.prepared.reader import PackedData
from orchestrator.recipe.schema import Recipe
from orchestrator.storage.open import open_store

SPECIAL = ["<|head|>", "<|body|>", "<|eot|>", "<|eom|>", "<|ret|>", "[INST]", "[/INST]", "[CALLS]", "[RESULT]"]
ROWS = [
    {"prompt": "What is 2 + 2?", "completion": "4"},
    {"prompt": "Name a caf\u00e9 drink, please", "completion": 'A "flat white"; or tea.\nBoth are hot.'},
    {"prompt": "Say hi in \u4e2d\u6587", "completion": "\u4f60\u597d \U0001f600"},
]


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def result(text, **fields):
    """Returns the message that carries a tool's result."""
    return {"role": "tool", "content": text, **fields}


def call(name, **arguments):
    """Returns a tool call in OpenAI's format."""
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name, **types):
    """Returns a tool's definition in OpenAI's format. The first parameter is the required one."""
    properties = {key: {"type": kind, "description": f"The {key}."} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)[:1]}
    return {"type": "function", "function": {"name": name, "description": f"Does {name}.", "parameters": parameters}}


def turns(*texts):
    """Returns messages with these texts, which alternate between the user and the assistant."""
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


class DataWorkspace:
    """A folder and a model, with which a test writes data files, prepares them and inspects the result."""

    def __init__(self, folder, model):
        self.folder, self.model = folder, model

    def with_template(self, template, special=SPECIAL):
        """Returns a workspace whose copy of the model has this chat template and these special tokens."""
        model = shutil.copytree(self.model, self.folder / "chat-model", dirs_exist_ok=True)
        config = json.loads((model / "tokenizer_config.json").read_text())
        config |= {"chat_template": template, "additional_special_tokens": special}
        (model / "tokenizer_config.json").write_text(json.dumps(config))
        return DataWorkspace(self.folder, model)

    def recipe(self, path, **data):
        return Recipe(name="test", model=str(self.model), data={"path": str(path), "seq_len": 512, "pack": True} | data)

    def write(self, content, name="data.jsonl"):
        """Writes bytes, text, or a list of rows as JSONL, and returns the file's path."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        content = jsonl(content) if isinstance(content, list) else content
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def write_folder(self, name, files):
        for file, content in files.items():
            self.write(content, f"{name}/{file}")
        return self.folder / name

    def prepare(self, content, name="data.jsonl", **data):
        return prepare(self.recipe(self.write(content, name), **data))

    def reader(self, prepared):
        store = open_store(str(self.folder / "store"))
        upload(prepared, store)
        return PackedData(store, prepared.info, self.folder / "cache")

    def examples(self, prepared, held_out=False):
        """Returns each example's tokens and trained flags, in no particular order."""
        reader = self.reader(prepared)
        examples = []
        for packed in reader.eval(0, 10**9) if held_out else reader.batch(1, prepared.info.sequences, 0):
            starts = np.flatnonzero(packed.positions == 0)[1:]
            examples += zip(np.split(packed.tokens, starts), np.split(packed.trained, starts), strict=True)
        return [(tokens.tolist(), trained.tolist()) for tokens, trained in examples]

    def tokenizer(self, prepared):
        files = self.reader(prepared).tokenizer_files()
        tokenizer = Tokenizer.from_buffer(files["tokenizer.json"])
        tokenizer.add_special_tokens(json.loads(files["tokenizer_config.json"]).get("additional_special_tokens", []))
        return tokenizer

    def stops(self, prepared):
        """Returns the stop tokens of the prepared data, as text."""
        return set(map(self.tokenizer(prepared).id_to_token, prepared.info.stop_tokens))

    def texts(self, prepared, held_out=False):
        """Returns the examples as sorted texts, with [[ ]] around what is trained."""
        tokenizer = self.tokenizer(prepared)
        texts = []
        for tokens, trained in self.examples(prepared, held_out):
            edges = [index for index in range(1, len(tokens)) if trained[index] != trained[index - 1]]
            text, shown = "", 0
            for end in [*edges, len(tokens)]:
                so_far = tokenizer.decode(tokens[:end], skip_special_tokens=False)
                text, shown = text + (f"[[{so_far[shown:]}]]" if trained[end - 1] else so_far[shown:]), len(so_far)
            texts.append(text)
        return sorted(texts)
