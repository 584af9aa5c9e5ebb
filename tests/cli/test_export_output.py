"""Tests that `orch export` returns whatever a script left in its folders, such as odd names and links."""

import json
import os
import shutil

import pytest

from tests.support import orch

pytestmark = pytest.mark.slow

NAMES = ["plain", "a\\b", "line\nbreak", "bad\udcff", "x.orch-partial", ".DS_Store", "/".join(["d" * 200] * 8)]
SCRIPT = f"""
import os, pathlib, socket

def fill(folder):
    for name in {NAMES!a}:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(ascii(name))
    (folder / "empty").mkdir()
    (folder / "run.sh").write_text("true")
    (folder / "run.sh").chmod(0o755)
    links = dict(hub=os.environ["HUB"], same="plain", here=".", loop="loop", dangling="nowhere", up="/")
    for name, target in links.items():
        (folder / name).symlink_to(target)
    os.mkfifo(folder / "pipe")
    os.chdir(folder)
    socket.socket(socket.AF_UNIX).bind("socket")

saves, output = (pathlib.Path(os.environ[f"ORCH_{{kind}}_DIR"]) for kind in ("CHECKPOINT", "OUTPUT"))
fill(saves / "tmp")
(saves / "tmp").rename(saves / "step-1")
(saves / "circle").symlink_to("circle")
fill(real := output.with_name("elsewhere"))
(real / "best").symlink_to(saves / "step-1" / "plain")
output.rmdir()
output.symlink_to(real)
"""
LEFT_OUT = ["'loop' (", "'dangling' (", "'up' (", "'pipe' (", "'socket' ("]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Runs the script, and returns its store and the text that the launch printed."""
    folder = tmp_path_factory.mktemp("odd")
    (folder / "hub" / "snapshot").mkdir(parents=True)
    (folder / "hub" / "blob").write_text("weights")
    (folder / "hub" / "snapshot" / "model").symlink_to("../blob")
    (folder / "job.py").write_text(SCRIPT)
    recipe = {"command": "python job.py", "env": {"HUB": str(folder / "hub" / "snapshot")}}
    (folder / "job.yaml").write_text(json.dumps(recipe))
    result = orch("launch", folder / "job.yaml", "--provider", "local", "--store", folder / "store")
    return folder / "store", " ".join((result.stdout + result.stderr).split())


@pytest.fixture
def stored_output(finished, tmp_path):
    """Returns the folder of the run's output, in a copy of the store."""
    return next(shutil.copytree(finished[0], tmp_path / "store").glob("job/attempts/*/output"))


def export(tmp_path, code=0):
    """Exports the run to `tmp_path / "out"`, and returns stderr as one line."""
    return " ".join(orch("export", "job", tmp_path / "out", "--store", tmp_path / "store", code=code).stderr.split())


def assert_complete(folder):
    """Asserts that `folder` holds all the files, modes and links that the script made and that can be exported."""
    assert [(folder / name).read_text() for name in NAMES] == list(map(ascii, NAMES))
    assert (folder / "empty").is_dir()
    assert os.access(folder / "run.sh", os.X_OK) and not os.access(folder / "plain", os.X_OK)
    assert (folder / "hub" / "model").read_text() == "weights" and not (folder / "hub").is_symlink()
    assert ((folder / "same").read_text(), os.readlink(folder / "here")) == ("'plain'", ".")


def test_an_output_is_exported_and_the_entries_that_cannot_be_are_named(finished, stored_output, tmp_path):
    for junk_name in (".DS_Store", "._plain", "Thumbs.db"):
        (stored_output / junk_name).write_text("junk")
    stderr = export(tmp_path)
    assert_complete(tmp_path / "out")
    assert (tmp_path / "out" / "best").read_text() == "'plain'"
    assert os.readlink(tmp_path / "out" / "same") == "plain"
    assert all(name in stderr and name in finished[1] for name in LEFT_OUT)
    assert "damaged" not in stderr and not (tmp_path / "out" / "Thumbs.db").exists()


def test_a_checkpoint_is_exported_in_the_same_way_when_there_is_no_output(finished, stored_output, tmp_path):
    shutil.rmtree(stored_output)
    assert "Using its last checkpoint" in export(tmp_path)
    assert_complete(tmp_path / "out" / "step-1")
    assert "'step-1/pipe' (" in finished[1]


def test_damaged_files_are_named_and_the_rest_are_exported(stored_output, tmp_path):
    (stored_output / "plain").unlink()
    (stored_output / "run.sh").write_text("")
    (stored_output / "best").write_text("'pl")
    assert "'best', 'plain', 'run.sh'" in export(tmp_path, code=1)
    assert (tmp_path / "out" / "hub" / "model").exists() and not (tmp_path / "out" / "run.sh").exists()


def test_junk_files_do_not_make_an_output_of_the_first_release_count_as_damaged(tmp_path):
    store = shutil.copytree("tests/stores/format-1/store", tmp_path / "store")
    output = next(store.glob("whole/attempts/*/output"))
    names = sorted(os.listdir(output))
    for junk_name in (".DS_Store", "._SHA256SUMS", "Thumbs.db"):
        (output / junk_name).write_text("junk")
    assert "damaged" not in orch("export", "whole", tmp_path / "out", "--store", store).stderr
    assert sorted(os.listdir(tmp_path / "out")) == sorted([*names, "README.md"])
