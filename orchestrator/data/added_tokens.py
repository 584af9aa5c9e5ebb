"""Add tokens to a tokenizer so that decoding still gives back the text.

Many tokenizers put a space before every stretch between added tokens, and some decoders respell a token's characters.
Text without the recipe's tokens keeps the ids that its publisher's tokenizer gives it.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers

from orchestrator.data.tokenizer_limits import flattened
from orchestrator.messages.errors import InputError

_SPACES = " \u2581"


def add_tokens(backend: Any, tokens: Sequence[str]) -> None:
    """None is special, or decoding would drop it from the model's answers."""
    has_prefix = bool(tokens) and (_prefix_in_normalizer(backend) or _prepends(backend))
    if has_prefix:
        # A normalized token is found after the space has been put in. Its own pattern must not begin with one.
        spellings = (backend.normalizer.normalize_str(token)[1:] for token in tokens)
        start = Regex(rf"\A[{_SPACES}](?={_any_of(spellings)})")
        backend.normalizer = normalizers.Sequence([backend.normalizer, normalizers.Replace(start, "")])
    backend.add_tokens([AddedToken(token, normalized=has_prefix) for token in tokens])


def mend_decoder(backend: Any) -> bool:
    """Returns whether it had to be changed for the tokens that may stand in a user's text."""
    kinds = [step["type"] for step in _steps(backend.decoder)]
    tokens = [token for token in backend.get_added_tokens_decoder().values() if not token.special]
    before, after = [], []
    for token in (token.content for token in tokens if kinds and backend.model.token_to_id(token.content) is None):
        if (decoded := backend.decoder.decode([token])).strip() == token.strip():
            continue
        if "ByteLevel" in kinds:
            ((as_bytes, _),) = pre_tokenizers.ByteLevel(False, use_regex=False).pre_tokenize_str(token)
            before.append(decoders.Replace(Regex(rf"\A{_any_of([token])}\z"), as_bytes))
        elif decoded.strip():
            after.append(decoders.Replace(decoded.strip(), token.strip()))
    split_off = [token.content for token in tokens if not token.normalized]
    if split_off and "Fuse" in kinds and _adds_a_space_after(backend, split_off[0]):
        after.append(decoders.Replace(Regex(f"(?<={_any_of(split_off)}) "), ""))
    if before or after:
        backend.decoder = decoders.Sequence([*before, backend.decoder, *after])
    return bool(before or after)


def check_round_trip(backend: Any, tokens: Sequence[str], name: str) -> None:
    """A tokenizer that changes even plain words, as by lowering their case, cannot be held to it."""
    for token in tokens if _round_trip(backend, "A(b)c") == "A(b)c" else ():
        if (found := _round_trip(backend, text := f"a{token}b")) != text:
            raise InputError(
                f"data.add_tokens: with {token!r:.60} as one token, {name} would decode {text!r:.70} as "
                f"{found!r:.70}. Leave that token out, or spell it differently."
            )


def _round_trip(backend: Any, text: str) -> str:
    return str(backend.decode(backend.encode(text, add_special_tokens=False).ids, skip_special_tokens=False)).strip()


def _adds_a_space_after(backend: Any, token: str) -> bool:
    """Returns whether it always adds one, so that taking one away loses nothing."""
    return [_round_trip(backend, f"{token}{gap}b") for gap in ("", " ")] == [f"{token} b", f"{token}  b"]


def _prepends(backend: Any) -> bool:
    return any(step["type"] == "Prepend" and step["prepend"] in _SPACES for step in _steps(backend.normalizer))


def _prefix_in_normalizer(backend: Any) -> bool:
    """Moves a pre-tokenizer's leading space to the normalizer, where it has the same effect. Returns whether it did."""
    splitter = backend.pre_tokenizer
    first = splitter[0] if isinstance(splitter, pre_tokenizers.Sequence) and _steps(splitter) else splitter
    if isinstance(first, pre_tokenizers.Metaspace) and first.prepend_scheme == "always":
        first.prepend_scheme, present = "never", _SPACES
    elif isinstance(first, pre_tokenizers.ByteLevel) and first.add_prefix_space:
        first.add_prefix_space, present = False, " "
    else:
        return False
    steps = [normalizers.Prepend(" "), normalizers.Replace(Regex(rf"\A (?=[{present}])"), "")]
    backend.normalizer = normalizers.Sequence([backend.normalizer, *steps] if _steps(backend.normalizer) else steps)
    return True


def _steps(part: Any) -> list[dict[str, Any]]:
    steps = flattened(json.loads(part.__getstate__())) if part is not None else []
    return [step for step in steps if step["type"] != "Sequence"]


def _any_of(texts: Any) -> str:
    return "|".join(map(re.escape, texts))
