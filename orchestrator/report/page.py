"""Renders and writes a page.

Names and log lines are escaped, and the page may load nothing and run one known script.
"""

import base64
import hashlib
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from orchestrator import __version__
from orchestrator.experiments.sweep.results import load_sweep
from orchestrator.messages.errors import InputError
from orchestrator.messages.units import usd
from orchestrator.recipe.secrets import redactor_for
from orchestrator.report.comparison_view import MAX_RUNS, comparison_view
from orchestrator.report.facts import read_facts
from orchestrator.report.run_view import run_view
from orchestrator.report.sweep_view import sweep_view
from orchestrator.storage.base import Store
from orchestrator.system.cache import replacing
from orchestrator.text.cleaning import strip_control_codes

_ASSETS = Path(__file__).with_name("assets")
_SIGNATURE = b'<meta name="generator" content="orch'


def write_report(store: Store, name: str, path: Path, others: Sequence[str] = ()) -> None:
    """Writes the page of a run or a sweep, or compares the run with `others`. It overwrites only an earlier report."""
    if len(runs := list(dict.fromkeys([name, *others]))) > MAX_RUNS:
        raise InputError(f"A report compares {MAX_RUNS} runs at most.")
    try:
        if path.is_file() and path.stat().st_size and not _is_report(path):
            raise InputError(f"{path} exists and is not a report of orch. Name another file with --out.")
        if len(runs) > 1:
            page = render(comparison_view(store, runs))
        else:
            sweep = load_sweep(store, name)
            page = render(sweep_view(store, sweep) if sweep else run_view(read_facts(store, name)))
        path.parent.mkdir(parents=True, exist_ok=True)
        _write_atomically(path, page.encode(errors="replace"))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Name another file with --out.") from error


def render(view: dict[str, Any]) -> str:
    """Returns the page with every text redacted, since pages get shared and an older run's log may hold secrets."""
    redact = redactor_for(*view["recipes"])
    environment = jinja2.Environment(
        finalize=lambda value: redact(value) if isinstance(value, str) and not isinstance(value, Markup) else value,
        loader=jinja2.FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(usd=usd, plain=strip_control_codes)
    style, script = ((_ASSETS / name).read_text(encoding="utf-8") for name in ("report.css", "readout.js"))
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    assets = {"style": Markup(style), "script": Markup(script), "script_hash": script_hash, "version": __version__}
    return environment.get_template(f"{view['kind']}.html").render(view | assets)


def _write_atomically(path: Path, page: bytes) -> None:
    """Writes so that a failure leaves an earlier report intact. A link stays a link, and a pipe or device is kept."""
    if path.exists() and not path.is_file():
        path.write_bytes(page)
        return
    with replacing(path.resolve()) as partial:
        partial.write_bytes(page)
        if path.exists():
            shutil.copymode(path, partial)


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return _SIGNATURE in file.read(500)
