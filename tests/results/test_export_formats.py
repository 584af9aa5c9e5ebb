"""Tests that a new export format needs only one module and one line in the table of formats."""

import json
import os
import runpy
import shutil
from pathlib import Path

import pytest

from orchestrator.messages.errors import InputError
from orchestrator.models import export_formats
from orchestrator.models.export_formats import format_named
from orchestrator.recipe.training import METHODS
from orchestrator.results.export import export_run
from orchestrator.storage.folder_sync import checksums_match
from orchestrator.storage.open import open_store
from tests.support import orch

TOY_WRITER = """
import json

def write(folder, origin, weights):
    (folder / "shapes.json").write_text(json.dumps({name: list(tensor.shape) for name, tensor in weights}))
    return "Checked the shapes."
"""
TOY_TABLE_LINE = """
from orchestrator.models.export_formats import EXPORT_FORMATS, CardText, ExportFormat, MadeFrom

EXPORT_FORMATS.append(ExportFormat("toy", "toy_writer", MadeFrom.ADAPTER, CardText("toys", "Play with {name}.")))
"""


@pytest.fixture
def store(tmp_path):
    """Returns a store in which the LoRA run `whole` has finished and delivered its adapter."""
    stored = Path(__file__).parents[1] / "stores" / "format-1" / "store"
    return open_store(str(shutil.copytree(stored, tmp_path / "store")))


@pytest.fixture
def toy_format(tmp_path, monkeypatch):
    """Adds the format `toy` to the table, both here and in the process that converts a checkpoint."""
    (tmp_path / "toy_writer.py").write_text(TOY_WRITER)
    (tmp_path / "sitecustomize.py").write_text(TOY_TABLE_LINE)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(tmp_path), os.getenv("PYTHONPATH")])))
    monkeypatch.setattr(export_formats, "EXPORT_FORMATS", list(export_formats.EXPORT_FORMATS))
    runpy.run_path(str(tmp_path / "sitecustomize.py"))


@pytest.mark.usefixtures("toy_format")
def test_a_run_is_exported_in_a_format_that_only_the_table_knows(store, tmp_path):
    folder = tmp_path / "out"

    exported = export_run(store, "whole", folder, format_name="toy")

    assert (exported.step, exported.checked) == (12, "Checked the shapes.")
    assert sorted(os.listdir(folder)) == ["README.md", "SHA256SUMS", "shapes.json"]
    assert checksums_match(folder)
    shapes = json.loads((folder / "shapes.json").read_text())
    assert shapes and all("lora" in name for name in shapes)
    card = (folder / "README.md").read_text()
    assert "library_name: toys\n" in card and card.endswith("## Use\n\nPlay with out.")


def test_an_unknown_format_is_refused_with_the_known_names(store, tmp_path):
    with pytest.raises(InputError, match="Use one of: peft, transformers"):
        export_run(store, "whole", tmp_path / "out", format_name="toy")


def test_the_table_says_which_runs_a_format_accepts_merges_and_copies():
    peft, transformers, lora, full = (
        format_named("peft"),
        format_named("transformers"),
        METHODS["lora"],
        METHODS["full"],
    )
    assert peft.accepts(lora) and peft.can_copy_output(lora) and not peft.accepts(full)
    assert transformers.accepts(lora) and transformers.needs_merge(lora) and not transformers.can_copy_output(lora)
    assert transformers.can_copy_output(full) and not transformers.needs_merge(full)


def test_the_command_line_takes_a_formats_name(store, tmp_path):
    where = ("export", "whole", tmp_path / "out", "--store", store.url)
    assert "Use one of: peft, transformers" in orch(*where, "--format", "gif", code=2).stderr
    assert "Leave out --merge" in orch(*where, "--format", "peft", "--merge", code=2).stderr
    orch(*where, "--format", "peft")
    assert (tmp_path / "out/adapter_model.safetensors").exists()
