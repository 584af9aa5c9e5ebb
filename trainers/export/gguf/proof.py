"""Compares a GGUF file, as llama.cpp runs it, with the trained model: its prompts, tokens, stops and predictions."""

import math
import re
from collections.abc import Collection, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import torch

from orchestrator.data.chat.dialect import common_prefix_len
from orchestrator.data.chat.template import to_json
from orchestrator.data.rows.turns import Call, Turn
from orchestrator.data.tokenizing.tokenizer import ModelTokenizer
from orchestrator.evaluation.chat_format import ChatFormat
from orchestrator.messages.errors import OrchError
from trainers.export.check import failed
from trainers.export.gguf.reference import Probe
from trainers.export.gguf.server import LlamaServer
from trainers.export.gguf.vocabulary import added_bos

_TEXT = "It's 12,345.6 km  (isn't it?)\n\n\tdef f(x_y):\n    return 'café 東京 🙂'"
_SYSTEM, _QUESTION = Turn("system", "Answer briefly."), Turn("user", f"What is this? {_TEXT}")
_ANSWER = Turn("assistant", "A distance.")
_CALL = Turn("assistant", calls=(Call("measure", {"place": "Zürich", "times": 2}, "call00001"),))
_RESULT = Turn("tool", "12 km", call_id="call00001")
_PROPERTIES = {"place": {"type": "string", "description": "A city."}, "times": {"type": "integer"}}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["place"]}
_TOOLS = [{"type": "function", "function": {"name": "measure", "description": "Measures.", "parameters": _PARAMETERS}}]
_CHATS = [_QUESTION], [_SYSTEM, _QUESTION], [_SYSTEM, _QUESTION, _ANSWER, Turn("user", "Why?")]
_TOOL_CHATS = [_QUESTION], [_SYSTEM, _QUESTION, _CALL, _RESULT]
# Some templates write today's date, for which training has a fixed one.
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d? [A-Z][a-z]+ \d{4}|[A-Z][a-z]+ \d\d?, \d{4}")
_SHOWN_CHARS = 40


class Agreement(NamedTuple):
    """How llama.cpp's predictions compare with the trained model's, over all targets of the probes."""

    kl_nats: float  # This is the mean KL divergence, with all but llama.cpp's likeliest tokens taken as one.
    same_top_share: float
    log_probs: list[float]  # These are llama.cpp's, one for each target.
    renders_tools: bool = False


def check_prompts(server: LlamaServer, chat: ChatFormat) -> bool:
    """Fails the check unless llama.cpp renders and tokenizes chats as training does.

    Chats with tools may differ only if the run trained no calls. This returns whether they are the same too.
    """
    for turns in _CHATS:
        _check_prompt(server, chat, turns, [])
    try:
        for turns in _TOOL_CHATS:
            _check_prompt(server, chat, turns, _TOOLS)
    except OrchError:
        if chat.trained_calls:
            raise
        return False
    return True


def _check_prompt(server: LlamaServer, chat: ChatFormat, turns: list[Turn], tools: list[Any]) -> None:
    if not (expected := chat.prompt(turns, tools)):  # The template refuses this chat, so training skipped such rows.
        return
    rendered, bos = server.render(list(map(openai_message, turns)), tools), added_bos(chat.tokenizer, chat)
    whole = bos + rendered.removeprefix(bos)  # llama.cpp leaves out a first token that it adds again as it tokenizes.
    _compare_texts("its chat template gives", _DATE.sub("DATE", whole), _DATE.sub("DATE", expected))
    _compare_tokens(chat.tokenizer, server.tokenize(rendered, as_prompt=True), whole)


def check_tokens(
    server: LlamaServer, tokenizer: ModelTokenizer, probes: Sequence[Probe], chat: ChatFormat | None
) -> None:
    """Fails the check unless llama.cpp splits the text of the run's rows into the tokens that training does."""
    bos = added_bos(tokenizer, chat) if chat else ""
    if not chat:
        _compare_tokens(tokenizer, server.tokenize(_TEXT, as_prompt=True), _TEXT, tokenizer.text_prefix)
    for probe in probes:
        # Plain text is typed without special tokens. A chat gets its first one back if the probe has lost its start.
        text = tokenizer.backend.decode(probe.tokens, skip_special_tokens=not chat).lstrip()
        text = bos + text.removeprefix(bos)
        _compare_tokens(tokenizer, server.tokenize(text, as_prompt=False), text)


def check_stops(server: LlamaServer, tokenizer: ModelTokenizer, stops: Collection[int], context: list[int]) -> None:
    """Fails the check unless llama.cpp stops at each token that ends a trained answer."""
    for stop in stops:
        if not server.predict(context, stop).stops:
            raise failed(f"llama.cpp does not stop at {tokenizer.backend.id_to_token(stop)}, which ends its answers")


def compare_predictions(
    server: LlamaServer,
    tokenizer: ModelTokenizer,
    probes: Sequence[Probe],
    trained: torch.Tensor,
    stops: Collection[int],
) -> Agreement:
    """Returns the agreement with the `trained` log-probabilities. It fails if llama.cpp would stop within an answer."""
    divergences, same_tops, log_probs = [], [], []
    targets = ((probe.tokens[:at], probe.tokens[at]) for probe in probes for at in probe.targets)
    for (context, token), expected in zip(targets, trained, strict=True):
        prediction = server.predict(context, token)
        if prediction.stops and token not in stops:
            raise failed(f"llama.cpp stops at {tokenizer.backend.id_to_token(token)}, which is part of its answers")
        divergences.append(_kl_nats(expected, prediction.top))
        same_tops.append(next(iter(prediction.top)) == int(expected.argmax()))
        log_probs.append(prediction.log_prob)
    return Agreement(fmean(divergences), fmean(same_tops), log_probs)


def openai_message(turn: Turn) -> dict[str, Any]:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": to_json(call.arguments)}}
        for call in turn.calls
    ]
    optional = {"tool_calls": calls, "tool_call_id": turn.call_id}
    return {"role": turn.role, "content": turn.text} | {key: value for key, value in optional.items() if value}


def _kl_nats(expected: torch.Tensor, top: dict[int, float]) -> float:
    def with_rest(log_probs: torch.Tensor) -> torch.Tensor:
        probs = log_probs.double().exp()
        return torch.cat([probs, 1 - probs.sum(0, keepdim=True)]).clamp(min=1e-7)

    # A model that overflows has NaN for a probability, which llama.cpp sends as null.
    actual = torch.tensor([math.nan if value is None else value for value in top.values()])
    p, q = with_rest(expected[list(top)]), with_rest(actual)
    return float((p * (p / q).log()).sum().clamp(min=0).nan_to_num(math.inf))


def _compare_texts(subject: str, actual: str, expected: str) -> None:
    if actual != expected:
        start = max(0, common_prefix_len(actual, expected) - _SHOWN_CHARS // 4)
        shown = [repr(text[start : start + _SHOWN_CHARS]) for text in (actual, expected)]
        raise failed(f"in llama.cpp {subject} {shown[0]} where training has {shown[1]}")


def _compare_tokens(tokenizer: ModelTokenizer, actual: list[int], text: str, prefix: Sequence[int] = ()) -> None:
    expected = [*prefix, *tokenizer.backend.encode(text, add_special_tokens=False).ids]
    pieces = ("|".join(str(tokenizer.backend.id_to_token(token)) for token in side) for side in (actual, expected))
    _compare_texts("its tokens are", *pieces)
