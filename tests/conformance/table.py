"""Reads and writes orchestrator/models/support.json, and the manual's table that is generated from it."""

import json
import re
from collections import defaultdict
from pathlib import Path

from orchestrator.models.config import PACKED_ARCHITECTURES
from orchestrator.models.families import FAMILIES

ROOT = Path(__file__).parents[2]
TABLE, PAGE = ROOT / "orchestrator/models/support.json", ROOT / "docs/reference/models.md"
VERDICT_KEYS = ("refused", "fails")
ENCODER_DECODER = "it has an encoder, and orch trains decoders"
LOOKS_AHEAD = "its tokens attend to later ones, so it would read the answers that it should predict"
NOT_ON_TEXT = "it does not predict text from text alone"


def read():
    return json.loads(TABLE.read_text())


def write(entries):
    lines = (f"{json.dumps(kind)}: {json.dumps(entries[kind])}" for kind in sorted(entries))
    TABLE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    PAGE.write_text(page(entries))


def decoders(entries):
    """Returns the entries of the architectures that are decoders of text."""
    others = ENCODER_DECODER, LOOKS_AHEAD, NOT_ON_TEXT
    return {kind: entry for kind, entry in entries.items() if entry.get("refused") not in others}


def passes(entry):
    """Returns whether the architecture passes.

    A failure of QLoRA alone still counts as a pass, and is listed separately.
    """
    return "refused" not in entry and set(entry.get("fails", ())) <= {"qlora"}


def page(entries):
    """Returns the text of the manual's page, with its table generated from `entries`."""
    rows = defaultdict(list)
    for kind, entry in sorted(entries.items()):
        rows[_result(kind, entry)].append(f"`{kind}`")
    passing = sum(map(passes, entries.values()))
    lines = [
        f"transformers has {len(entries)} causal and image-text architectures, of which {len(decoders(entries))} are "
        f"decoders of text. **{passing} pass:** {passing / len(decoders(entries)):.0%}.",
        "",
        "| result | count | `model_type` |",
        "|---|---|---|",
        *(f"| {result} | {len(kinds)} | {', '.join(kinds)} |" for (_, result), kinds in sorted(rows.items())),
        "",
        f"These also pass with [images](../images.md): {', '.join(f'`{kind}`' for kind in _with_images(entries))}. "
        "Any other is refused if a row has one.",
    ]
    return re.sub(r"(?s)(?<=<!-- table -->\n).*(?=\n<!-- end -->)", lambda _: "\n".join(lines), PAGE.read_text())


def _with_images(entries):
    return [kind for kind, entry in sorted(entries.items()) if entry.get("tower") and passes(entry)]


def _result(kind, entry):
    """Returns the sort position and the label of the table row in which the architecture belongs."""
    if "refused" in entry:
        return 4 + (kind not in decoders({kind: entry})), f"Refused: {entry['refused']}"
    if "fails" in entry:
        return 3, f"Fails, and is refused with: {', '.join(entry['fails'])}"
    if kind in PACKED_ARCHITECTURES:
        return 0, "Passes, packed"
    return (1, "Passes") if entry.get("text_type", kind) in FAMILIES else (2, "Passes, with estimated memory")
