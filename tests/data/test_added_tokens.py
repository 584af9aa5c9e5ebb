"""Tests that every layout of tokenizer gives the publisher's token ids, and decodes them to the user's text."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from orchestrator.data.tokenizing.tokenizer import ModelTokenizer
from orchestrator.messages.errors import InputError

SPACE = "\u2581"
ADDED = ("<plan>", "</plan>", "<caf\u00e9>", f"<a{SPACE}b>", "<two words>")
TEXTS = [
    "<plan>go</plan>now",
    "a <plan> go </plan> now",
    "<plan></plan>\n\n1. x",
    "x<caf\u00e9>y",
    f"x<a{SPACE}b>y <two words>z",
]
PLAIN = ["go  now", " lead", "a</s>b</s> c", "One:\n\n1. go\n\n22. now"]


def sentencepiece(normalizer=None, pre_tokenizer=None, decoder=None):
    symbols = [*(f"<0x{byte:02X}>" for byte in range(256)), SPACE, *"abcgnowxyz", f"{SPACE}g", f"{SPACE}go"]
    backend = Tokenizer(
        models.BPE(
            {symbol: at for at, symbol in enumerate(symbols)}, [(SPACE, "g"), (f"{SPACE}g", "o")], byte_fallback=True
        )
    )
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.normalizer, backend.pre_tokenizer, backend.decoder = normalizer, pre_tokenizer, decoders.Sequence(steps)
    return backend


def byte_level(pre_tokenizer):
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "\u010a\u010a"]
    backend = Tokenizer(models.BPE({symbol: at for at, symbol in enumerate(symbols)}, [("\u010a", "\u010a")]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizer, decoders.ByteLevel()
    return backend


DIGITS = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
LAYOUTS = {
    "prepended": (
        "LlamaTokenizer",
        lambda: sentencepiece(normalizers.Sequence([normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)])),
    ),
    "metaspace first": ("LlamaTokenizer", lambda: sentencepiece(None, pre_tokenizers.Metaspace(SPACE, "first", False))),
    "metaspace always": (
        "LlamaTokenizer",
        lambda: sentencepiece(None, pre_tokenizers.Metaspace(SPACE, "always", False)),
    ),
    "bytes": ("GPT2Tokenizer", lambda: byte_level(pre_tokenizers.ByteLevel(add_prefix_space=False))),
    "bytes after a space": ("GPT2Tokenizer", lambda: byte_level(pre_tokenizers.ByteLevel(add_prefix_space=True))),
    "bytes after a space, in a sequence": (
        "GPT2Tokenizer",
        lambda: byte_level(pre_tokenizers.Sequence([pre_tokenizers.ByteLevel(True)])),
    ),
    "digits and bytes": ("GPT2Tokenizer", lambda: byte_level(pre_tokenizers.Sequence(DIGITS))),
}


def published_tokenizer(layout, *added_tokens):
    """Returns a tokenizer of this layout, and the files that its publisher would ship."""
    name, build_backend = LAYOUTS[layout]
    backend = build_backend()
    backend.add_special_tokens(["</s>"])
    backend.add_tokens(list(added_tokens))
    config = json.dumps({"tokenizer_class": name, "eos_token": "</s>", "add_prefix_space": True})
    return backend, {"tokenizer.json": backend.to_str().encode(), "tokenizer_config.json": config.encode()}


def ids(backend, text):
    return backend.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize("added", [(), ADDED])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_text_gets_the_ids_of_the_publishers_file(layout, added):
    original, files = published_tokenizer(layout)
    ours = ModelTokenizer("model", files, added).backend
    assert [ids(ours, text) for text in PLAIN] == [ids(original, text) for text in PLAIN]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_added_tokens_decode_to_the_users_text_in_the_export_too(layout, tmp_path):
    from transformers import AutoTokenizer

    tokenizer = ModelTokenizer("model", published_tokenizer(layout)[1], ADDED)
    for name, content in tokenizer.files_for_export(chat=False).items():
        (tmp_path / name).write_bytes(content)
    exported = AutoTokenizer.from_pretrained(tmp_path)
    for text in TEXTS:
        token_ids = ids(tokenizer.backend, text)
        assert all((tokenizer.backend.token_to_id(token) in token_ids) == (token in text) for token in ADDED)
        assert exported.encode(text, add_special_tokens=False) == token_ids
        assert exported.decode(token_ids).removeprefix(" " * ("after a space" in layout)) == text
    assert all(exported.encode(text, add_special_tokens=False) == ids(tokenizer.backend, text) for text in PLAIN)


def test_the_space_that_a_publisher_puts_after_its_own_tag_is_not_decoded():
    from tokenizers import AddedToken

    original, files = published_tokenizer("prepended", AddedToken("<think>", normalized=False))
    ours = ModelTokenizer("model", files).backend
    for text in ("a<think>go", "a<think> go"):
        assert ids(ours, text) == ids(original, text) and ours.decode(ids(ours, text)) == text


def test_a_token_that_cannot_be_decoded_is_refused():
    with pytest.raises(InputError, match="add_tokens: with '\u00e9' as one token"):
        _ = ModelTokenizer("model", published_tokenizer("bytes")[1], ("\u00e9",)).backend
