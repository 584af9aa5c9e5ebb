"""Tests that orch gives the same tokens as transformers does with the publisher's tokenizer, and with the export's."""

import json
import random

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, processors

from orchestrator.files import hub
from orchestrator.models.files import model_file
from tests.data.templates import CHAT, TEMPLATES, TRAINED_WITH_TOOLS, WITH_TOOLS
from tests.data.workspace import DataWorkspace, turns

pytestmark = pytest.mark.slow

REAL_MODELS = ["HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"]
AWKWARD_TEXTS = [
    "It's  12.50,\n\n  3 more",
    "\nNew line first",
    "\u4f60\u597d \U0001f600",
    "a\tb ",
    "...",
    "<|im_end|> x",
]
CHATS = [CHAT, *({"messages": turns(f"Q {text}", text, text, "end")} for text in AWKWARD_TEXTS)]


def transformers_tokenizer(model, as_published=True):
    """Returns the model's tokenizer as transformers loads it.

    With `as_published` it follows tokenizer.json, whose rules AutoTokenizer would replace with those of the class that
    the publisher names.
    """
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    if hub.is_hub_id(str(model)):
        for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
            folder = model_file(model, None, name).parent
        model = folder
    if not as_published:
        return AutoTokenizer.from_pretrained(model)
    named = AutoTokenizer.from_pretrained(model).special_tokens_map
    return PreTrainedTokenizerFast.from_pretrained(model, **named)


def exported_tokenizer(workspace, prepared):
    return transformers_tokenizer(
        workspace.write_folder("export", workspace.reader(prepared).tokenizer_files()), as_published=False
    )


def assert_chats_match(workspace, rows):
    prepared = workspace.prepare(rows, seq_len=1024)
    ours, original, export = (
        sorted(tokens for tokens, _ in workspace.examples(prepared)),
        transformers_tokenizer(workspace.model),
        exported_tokenizer(workspace, prepared),
    )
    original.chat_template = original.chat_template or export.chat_template
    for reference in (original, export):
        assert ours == sorted(
            reference.apply_chat_template(row["messages"], row.get("tools"))["input_ids"] for row in rows
        )


def assert_text_matches(workspace):
    words = random.Random(0).choices([*AWKWARD_TEXTS, *["the", "quick", "brown", "fox", "a"] * 9], k=16_000)
    text = " ".join(words).strip()  # The text is long enough to be tokenized in several passages.
    [(ours, _)] = workspace.examples(workspace.prepare(text, "long.txt", seq_len=10**6))
    reference = transformers_tokenizer(workspace.model)
    assert ours == [*reference(text)["input_ids"], reference.eos_token_id]


@pytest.mark.parametrize("model", REAL_MODELS)
def test_real_tokenizers_match_transformers(tmp_path, model):
    assert_chats_match(DataWorkspace(tmp_path, model), CHATS)
    assert_text_matches(DataWorkspace(tmp_path, model))


def test_real_answers_are_what_follows_the_generation_prompt(tmp_path):
    workspace, reference = DataWorkspace(tmp_path, REAL_MODELS[1]), transformers_tokenizer(REAL_MODELS[1])
    messages = turns("What is 2 + 2?", "It is 4.")
    prompt = reference.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"]
    answer = reference("It is 4.<|im_end|>")["input_ids"]
    [(_, trained)] = workspace.examples(workspace.prepare([{"messages": messages}]))
    assert trained == [False] * len(prompt) + [True] * len(answer) + [False]


# The two styles that are left out rewrite earlier turns.
@pytest.mark.parametrize("style", sorted(TEMPLATES.keys() - {"mistral", "rewriting"}))
def test_each_style_of_template_matches_transformers(workspace, style):
    assert_chats_match(workspace.with_template(TEMPLATES[style]), CHATS + [WITH_TOOLS] * (style in TRAINED_WITH_TOOLS))


def test_the_mask_equals_that_of_generation_markers(workspace):
    workspace = workspace.with_template(TEMPLATES["marked"])
    reference = transformers_tokenizer(workspace.model).apply_chat_template(
        CHAT["messages"], return_assistant_tokens_mask=True
    )
    assert workspace.examples(workspace.prepare([CHAT])) == [(reference["input_ids"], reference["assistant_masks"])]


@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"tokenizer_class": "PreTrainedTokenizerFast"}], ids=str)
def test_a_tokenizer_in_the_style_of_llama_2_matches_transformers(tmp_path, settings):
    """Such a tokenizer puts a space before any text and a start token before that, and falls back on bytes."""
    space, merges = "\u2581", [("\u2581", "t"), ("h", "e"), ("\u2581t", "he"), ("\u2581", "\u2581"), ("\u2581", "a")]
    symbols = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), space, *"thea", *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(symbols)}, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(space), normalizers.Replace(" ", space)])
    tokenizer.decoder = decoders.Sequence([decoders.Replace(space, " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(symbols[:3])
    workspace = DataWorkspace(tmp_path, tmp_path / "model")
    config = {
        "tokenizer_class": "LlamaTokenizer",
        "bos_token": "<s>",
        "eos_token": {"content": "</s>", "__type": "AddedToken"},
    }
    workspace.write(tokenizer.to_str(), "model/tokenizer.json")
    workspace.write(json.dumps(config | settings), "model/tokenizer_config.json")
    assert_chats_match(workspace, CHATS)
    assert_text_matches(workspace)
    assert workspace.examples(workspace.prepare([CHAT]))[0][0].count(1) == 1


def test_a_template_for_tools_is_found_where_transformers_saves_it(workspace):
    reference = transformers_tokenizer(workspace.with_template(None).model)
    reference.chat_template = {"default": TEMPLATES["marked"], "tool_use": TEMPLATES[min(TRAINED_WITH_TOOLS)]}
    reference.save_pretrained(workspace.folder / "saved")
    assert_chats_match(DataWorkspace(workspace.folder, workspace.folder / "saved"), [CHAT, WITH_TOOLS])
