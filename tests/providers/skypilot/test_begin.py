"""Tests that a job which begins beside SkyPilot's launch starts once, keeps no secret, and is safe from autodown."""

import io
import os
import subprocess
import sys
import tarfile

import pytest

from orchestrator.providers.packages import MACHINE_FILES
from orchestrator.providers.skypilot import outbox
from tests.cloud.user import until


def bundle_with(job):
    """Returns a packed bundle whose job.sh is the script `job`."""
    packed, script = io.BytesIO(), job.encode()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        file = tarfile.TarInfo("code/orchestrator/providers/bootstrap/job.sh")
        file.size = len(script)
        tar.addfile(file, io.BytesIO(script))
    return packed.getvalue()


def begin(state):
    """Starts bootstrap/begin.sh, which reads the bundle from its stdin."""
    return subprocess.Popen(["bash", MACHINE_FILES / "begin.sh", state, "one"], stdin=subprocess.PIPE)


def test_a_job_begins_once_whoever_asks_and_never_from_a_broken_copy(tmp_path):
    archive, jobs = bundle_with('echo $$ >>"$1/began"'), tmp_path / "jobs"
    broken = begin(tmp_path)
    broken.communicate(archive[:-30])
    assert broken.returncode
    assert not list(jobs.iterdir())

    rivals = [begin(tmp_path), begin(tmp_path)]
    until(lambda: len(list(jobs.iterdir())) == 2, "both to be unpacking")
    late = []
    for process in rivals:
        process.communicate(archive)
        late.append(until(lambda: (jobs / "one/began").exists() and begin(tmp_path), "the job"))
    for process in late:
        process.communicate(b"")  # SkyPilot's copy of the bundle is empty too, once orch has blanked it.
    assert [process.returncode for process in rivals + late] == [0] * 4
    assert [path.name for path in jobs.iterdir()] == ["one"]
    assert len((jobs / "one/began").read_text().split()) == 1


def test_the_outbox_is_private_and_keeps_no_secret_for_long():
    workdir = outbox.fill("first", b"hush")
    assert not (workdir.stat().st_mode | (workdir / outbox.ARCHIVE).stat().st_mode) & 0o077
    outbox.blank_archive("first")
    assert (workdir / outbox.ARCHIVE).read_bytes() == b""

    outbox.fill("second", b"hush")
    os.utime(workdir.parent, (0, 0))
    outbox.fill("third", b"hush")
    assert [outbox.exists(name) for name in ("first", "second", "third")] == [False, True, True]


@pytest.mark.slow
def test_skypilot_counts_a_machine_as_active_while_its_job_runs(tmp_path):
    python = tmp_path / "python"  # This Python ends the job the first time that it is called.
    job = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    python.write_text(f'#!/bin/sh\nkill {job.pid}\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    subprocess.run(["bash", MACHINE_FILES / "in_use.sh", str(job.pid), python, "0"], check=True)
    job.communicate()

    ask = "from sky.skylet import autostop_lib; print(autostop_lib.get_last_active_time())"
    assert float(subprocess.check_output([sys.executable, "-c", ask])) >= python.stat().st_mtime
