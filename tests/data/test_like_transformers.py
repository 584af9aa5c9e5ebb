"""The publisher's tokenizer.json gives the same tokens under transformers' templates, and so does the export."""

import json
import random

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, processors

from orchestrator.files import hub
from orchestrator.models.files import model_file
from tests.data.kit import Kit, turns
from tests.data.templates import CHAT, TEMPLATES, TRAINED_WITH_TOOLS, WITH_TOOLS

pytestmark = pytest.mark.slow

REAL = ["HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"]
AWKWARD = ["It's  12.50,\n\n  3 more", "\nNew line first", "\u4f60\u597d \U0001f600", "a\tb ", "...", "<|im_end|> x"]
CHATS = [CHAT, *({"messages": turns(f"Q {text}", text, text, "end")} for text in AWKWARD)]


def auto(model, as_published=True):
    """AutoTokenizer would put the rules of the class that a publisher names in place of its file's."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    if hub.is_hub_id(str(model)):
        for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
            folder = model_file(model, None, name).parent
        model = folder
    if not as_published:
        return AutoTokenizer.from_pretrained(model)
    named = AutoTokenizer.from_pretrained(model).special_tokens_map
    return PreTrainedTokenizerFast.from_pretrained(model, **named)


def exported(kit, prepared):
    return auto(kit.write_folder("export", kit.reader(prepared).tokenizer_files()), as_published=False)


def assert_chats_match(kit, rows):
    prepared = kit.prepare(rows, seq_len=1024)
    ours, original, export = (
        sorted(tokens for tokens, _ in kit.examples(prepared)),
        auto(kit.model),
        exported(kit, prepared),
    )
    original.chat_template = original.chat_template or export.chat_template
    for theirs in (original, export):
        assert ours == sorted(
            theirs.apply_chat_template(row["messages"], row.get("tools"))["input_ids"] for row in rows
        )


def assert_text_matches(kit):
    words = random.Random(0).choices([*AWKWARD, *["the", "quick", "brown", "fox", "a"] * 9], k=16_000)
    text = " ".join(words).strip()  # Long enough to be tokenized in several passages.
    [(ours, _)] = kit.examples(kit.prepare(text, "long.txt", seq_len=10**6))
    theirs = auto(kit.model)
    assert ours == [*theirs(text)["input_ids"], theirs.eos_token_id]


@pytest.mark.parametrize("model", REAL)
def test_real_tokenizers(tmp_path, model):
    assert_chats_match(Kit(tmp_path, model), CHATS)
    assert_text_matches(Kit(tmp_path, model))


def test_real_answers_are_what_follows_the_generation_prompt(tmp_path):
    kit, theirs = Kit(tmp_path, REAL[1]), auto(REAL[1])
    messages = turns("What is 2 + 2?", "It is 4.")
    prompt = theirs.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"]
    answer = theirs("It is 4.<|im_end|>")["input_ids"]
    [(_, trained)] = kit.examples(kit.prepare([{"messages": messages}]))
    assert trained == [False] * len(prompt) + [True] * len(answer) + [False]


@pytest.mark.parametrize("style", sorted(TEMPLATES.keys() - {"mistral", "rewriting"}))  # Those rewrite earlier turns.
def test_template_styles(kit, style):
    assert_chats_match(kit.with_template(TEMPLATES[style]), CHATS + [WITH_TOOLS] * (style in TRAINED_WITH_TOOLS))


def test_the_mask_equals_that_of_generation_markers(kit):
    kit = kit.with_template(TEMPLATES["marked"])
    theirs = auto(kit.model).apply_chat_template(CHAT["messages"], return_assistant_tokens_mask=True)
    assert kit.examples(kit.prepare([CHAT])) == [(theirs["input_ids"], theirs["assistant_masks"])]


@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"tokenizer_class": "PreTrainedTokenizerFast"}], ids=str)
def test_a_tokenizer_in_the_style_of_llama_2(tmp_path, settings):
    """It puts a space before any text and a token before that, and falls back on bytes."""
    space, merges = "\u2581", [("\u2581", "t"), ("h", "e"), ("\u2581t", "he"), ("\u2581", "\u2581"), ("\u2581", "a")]
    symbols = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), space, *"thea", *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(symbols)}, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(space), normalizers.Replace(" ", space)])
    tokenizer.decoder = decoders.Sequence([decoders.Replace(space, " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(symbols[:3])
    kit = Kit(tmp_path, tmp_path / "model")
    config = {
        "tokenizer_class": "LlamaTokenizer",
        "bos_token": "<s>",
        "eos_token": {"content": "</s>", "__type": "AddedToken"},
    }
    kit.write(tokenizer.to_str(), "model/tokenizer.json")
    kit.write(json.dumps(config | settings), "model/tokenizer_config.json")
    assert_chats_match(kit, CHATS)
    assert_text_matches(kit)
    assert kit.examples(kit.prepare([CHAT]))[0][0].count(1) == 1


def test_a_template_for_tools_is_found_where_transformers_saves_it(kit):
    theirs = auto(kit.with_template(None).model)
    theirs.chat_template = {"default": TEMPLATES["marked"], "tool_use": TEMPLATES[min(TRAINED_WITH_TOOLS)]}
    theirs.save_pretrained(kit.folder / "saved")
    assert_chats_match(Kit(kit.folder, kit.folder / "saved"), [CHAT, WITH_TOOLS])
