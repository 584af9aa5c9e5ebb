"""Add tokens to a tokenizer so that decoding still gives back the text.

Many tokenizers put a space before each piece of text between added tokens, and some decoders alter a token's
characters. `backend` is always a `tokenizers.Tokenizer`, which these functions change in place.

Text without the recipe's tokens keeps the ids that its publisher's tokenizer gives it.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers

from orchestrator.data.tokenizing.limits import flatten_steps
from orchestrator.messages.errors import InputError

_SPACES = " \u2581"


def add_tokens(backend: Any, tokens: Sequence[str]) -> None:
    """Adds the tokens as ordinary ones, since decoding would drop special tokens from the model's answers."""
    has_prefix = bool(tokens) and (_move_prefix_to_normalizer(backend) or _prepends_space(backend))
    if has_prefix:
        # A normalized token is matched after the prefix space has been inserted. The library normalizes the token too,
        # so "<x>" would become " <x>" and match only after a space. This step removes that space again.
        spellings = (backend.normalizer.normalize_str(token)[1:] for token in tokens)
        start = Regex(rf"\A[{_SPACES}](?={_any_of(spellings)})")
        backend.normalizer = normalizers.Sequence([backend.normalizer, normalizers.Replace(start, "")])
    backend.add_tokens([AddedToken(token, normalized=has_prefix) for token in tokens])


def repair_decoder(backend: Any) -> bool:
    """Makes the decoder give back the text of the non-special added tokens. Returns whether the decoder was changed."""
    step_types = [step["type"] for step in _steps(backend.decoder)]
    tokens = [token for token in backend.get_added_tokens_decoder().values() if not token.special]
    steps_before, steps_after = [], []
    for token in (token.content for token in tokens if step_types and backend.model.token_to_id(token.content) is None):
        if (decoded := backend.decoder.decode([token])).strip() == token.strip():
            continue
        if "ByteLevel" in step_types:
            ((as_bytes, _),) = pre_tokenizers.ByteLevel(False, use_regex=False).pre_tokenize_str(token)
            steps_before.append(decoders.Replace(Regex(rf"\A{_any_of([token])}\z"), as_bytes))
        elif decoded.strip():
            steps_after.append(decoders.Replace(decoded.strip(), token.strip()))
    unnormalized = [token.content for token in tokens if not token.normalized]
    if unnormalized and "Fuse" in step_types and _adds_a_space_after(backend, unnormalized[0]):
        steps_after.append(decoders.Replace(Regex(f"(?<={_any_of(unnormalized)}) "), ""))
    if steps_before or steps_after:
        backend.decoder = decoders.Sequence([*steps_before, backend.decoder, *steps_after])
    return bool(steps_before or steps_after)


def check_round_trip(backend: Any, tokens: Sequence[str], name: str) -> None:
    """Raises InputError if a text with one of the tokens does not survive encoding and decoding.

    A tokenizer that changes even plain words, such as by lowering their case, is not checked.
    """
    for token in tokens if _round_trip(backend, "A(b)c") == "A(b)c" else ():
        if (decoded := _round_trip(backend, text := f"a{token}b")) != text:
            raise InputError(
                f"data.add_tokens: with {token!r:.60} as one token, {name} would decode {text!r:.70} as "
                f"{decoded!r:.70}. Leave that token out, or spell it differently."
            )


def _round_trip(backend: Any, text: str) -> str:
    return str(backend.decode(backend.encode(text, add_special_tokens=False).ids, skip_special_tokens=False)).strip()


def _adds_a_space_after(backend: Any, token: str) -> bool:
    """Returns whether a round trip always adds a space after the token, so that removing one loses nothing."""
    return [_round_trip(backend, f"{token}{gap}b") for gap in ("", " ")] == [f"{token} b", f"{token}  b"]


def _prepends_space(backend: Any) -> bool:
    """Returns whether the normalizer puts a space before the text."""
    return any(step["type"] == "Prepend" and step["prepend"] in _SPACES for step in _steps(backend.normalizer))


def _move_prefix_to_normalizer(backend: Any) -> bool:
    """Moves a pre-tokenizer's prefix space to the normalizer, to the same effect. Returns whether there was one."""
    splitter = backend.pre_tokenizer
    first = splitter[0] if isinstance(splitter, pre_tokenizers.Sequence) and _steps(splitter) else splitter
    if isinstance(first, pre_tokenizers.Metaspace) and first.prepend_scheme == "always":
        first.prepend_scheme, space_chars = "never", _SPACES
    elif isinstance(first, pre_tokenizers.ByteLevel) and first.add_prefix_space:
        first.add_prefix_space, space_chars = False, " "
    else:
        return False
    steps = [normalizers.Prepend(" "), normalizers.Replace(Regex(rf"\A (?=[{space_chars}])"), "")]
    backend.normalizer = normalizers.Sequence([backend.normalizer, *steps] if _steps(backend.normalizer) else steps)
    return True


def _steps(component: Any) -> list[dict[str, Any]]:
    """Returns the JSON definition of each step of a normalizer, a pre-tokenizer or a decoder."""
    steps = flatten_steps(json.loads(component.__getstate__())) if component is not None else []
    return [step for step in steps if step["type"] != "Sequence"]


def _any_of(texts: Any) -> str:
    """Returns a regular expression that matches any of the texts."""
    return "|".join(map(re.escape, texts))
