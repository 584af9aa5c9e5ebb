"""Tests which files of a job's working folder are uploaded."""

import json
import subprocess

import pytest

from orchestrator.launch import workdir
from orchestrator.launch.options import LaunchOptions
from orchestrator.launch.prepare import prepare_launch
from orchestrator.launch.uploads import find_uploads
from orchestrator.messages.errors import InputError
from orchestrator.providers.skypilot.clouds import CLOUDS
from orchestrator.recipe.load import load_recipe
from orchestrator.recipe.schema import Recipe
from tests.fake_secrets import HUB_TOKEN, PRIVATE_KEY


def write_and_select(folder, files):
    """Writes the files into the folder, and returns the relative paths of all that would be uploaded from it."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [path.relative_to(folder).as_posix() for path in workdir.select(folder).files]


def test_ignore_files_apply_as_in_git_and_orchignore_overrides_them(tmp_path):
    files = dict.fromkeys(["a.py", "a.bin", "data/x.txt", "src/keep.bin", "src/no.txt", "src/data/y", "wanted.bin"], "")
    files |= {
        ".gitignore": "*.bin\n/data/\n",
        "src/.gitignore": "!keep.bin\nno.txt\n",
        ".orchignore": "!wanted.bin\n.*",
    }
    assert write_and_select(tmp_path, files) == ["a.py", "src/data/y", "src/keep.bin", "wanted.bin"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_ignore_file_that_was_saved_on_windows_applies(tmp_path, encoding):
    rules = "big.bin\r\n# a comment\r\n!\r\nodd\\\r\n.orchignore\r\n".encode(encoding)
    assert write_and_select(tmp_path, {".orchignore": rules, "big.bin": "", "é b.py": ""}) == ["é b.py"]


def test_environments_stores_and_secrets_are_not_uploaded(tmp_path):
    names = ["train.py", ".env", ".git/HEAD", "any/pyvenv.cfg", "runs/_summaries/a.json", "__pycache__/a.pyc"]
    assert write_and_select(tmp_path, dict.fromkeys(names, "")) == ["train.py"]


def test_no_clouds_key_folder_is_uploaded(tmp_path):
    names = ["train.py", *(f"{path}/config" for cloud in CLOUDS.values() for path in cloud.key_paths)]
    assert write_and_select(tmp_path, dict.fromkeys(names, "")) == ["train.py"]


def test_links_are_followed_but_loops_are_not(tmp_path):
    (tmp_path / "work").mkdir()
    for name, target in {"lib": "../lib", "loop": ".", "broken": "nowhere", "self": "self"}.items():
        (tmp_path / "work" / name).symlink_to(target)
    assert write_and_select(tmp_path / "work", {"../lib/shared.py": ""}) == ["lib/shared.py"]


def test_a_huge_folder_is_refused_and_its_largest_files_are_named(tmp_path):
    with (tmp_path / "model.bin").open("wb") as file:
        file.truncate(3 * workdir.MAX_BYTES)
    with pytest.raises(InputError, match=r"(?s)3.0 GB  model.bin\n.*train.py.*\.orchignore"):
        write_and_select(tmp_path, {"train.py": "pass"})


def test_too_many_files_are_refused_and_their_folder_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(workdir, "MAX_FILES", 5)
    with pytest.raises(InputError, match="6  images"):
        write_and_select(tmp_path, {f"images/{number}.png": "" for number in range(9)})


def git(folder, *arguments):
    return subprocess.run(["git", *arguments], cwd=folder, check=True, capture_output=True, text=True).stdout


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """Returns a git repository whose folder `a/work` is under ignore rules from each place that git reads."""
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "config"))
    (tmp_path / "config").write_text(f"[core]\nexcludesFile = {tmp_path / 'ignore'}\n")
    (tmp_path / "ignore").write_text("*.mine\n")
    (tmp_path / "top/a/work").mkdir(parents=True)
    git(top := tmp_path / "top", "init")
    (top / ".git/info").mkdir(exist_ok=True)
    (top / ".git/info/exclude").write_text("notes.md\n")
    (top / ".gitignore").write_text("*.private\n/a/work/out/\nscratch/\nlogs/*\n")
    (top / "a/.gitignore").write_text("work/data/*\n!work/data/kept\n")
    return top


FILES = ["a.py", "x.mine", "notes.md", "x.private", ":odd [name].private", "out/x", "data/x", "data/kept", "b/logs/x"]


def test_least_privilege_the_upload_is_what_git_would_add(repository):
    work = repository / "a/work"
    write_and_select(
        work, dict.fromkeys([*FILES, "tracked.private", "out/tracked"], "") | {"b/.gitignore": "!y.private\n"}
    )
    git(work, "add", "--force", "tracked.private", "out/tracked")
    selected = write_and_select(work, {"b/y.private": ""})
    assert sorted(selected) == sorted(git(work, "ls-files", "--cached", "--others", "--exclude-standard").splitlines())
    assert "tracked.private" in selected and "x.private" not in selected
    assert set(write_and_select(work, {".orchignore": "!out/\n!x.mine\n"})) - set(selected) == {
        ".orchignore",
        "out/x",
        "x.mine",
    }


def test_least_privilege_parent_ignore_rules_apply_without_git_and_in_a_folder_that_git_ignores(
    repository, monkeypatch
):
    assert write_and_select(repository / "scratch/try", {"a.py": "", "x.private": "", "x.mine": ""}) == ["a.py"]
    monkeypatch.setenv("PATH", "")
    files = dict.fromkeys(set(FILES) - {"x.mine"}, "")
    assert write_and_select(repository / "a/work", files) == ["a.py", "b/logs/x", "data/kept"]


def test_least_privilege_a_link_does_not_upload_a_file_that_is_excluded(repository):
    work = repository / "a/work"
    links = {"settings": "../x.private", "deploy": "../id_ed25519", "keys": "../.ssh", "lib": "../lib"}
    for name, target in links.items():
        (work / name).symlink_to(target)
    files = dict.fromkeys(["../x.private", "../id_ed25519", "../.ssh/config", "../lib/a.py", "../lib/y.private"], "")
    assert write_and_select(work, files) == ["lib/a.py"]


def plan_launch(folder, command):
    (folder / "job.yaml").write_text(json.dumps({"command": command}))
    return prepare_launch(
        load_recipe(folder / "job.yaml"), LaunchOptions(store=str(folder.parent / "store"), provider="local")
    )


def test_least_privilege_key_files_are_not_uploaded_and_are_named(tmp_path):
    keys = dict.fromkeys([".envrc", "id_rsa", "prod.env", "tls/server.key", ".git-credentials", ".pypirc"], "x")
    keys |= {
        "project-1f2e.json": json.dumps({"type": "service_account", "private_key": PRIVATE_KEY}),
        "deploy": PRIVATE_KEY,
        "notes.txt": f"mine is {HUB_TOKEN}".encode("utf-16"),
        "other.yaml": "command: 'true'\nenv:\n  db_password: >\n    tulip\n",
        "pip.conf": "index-url = https://me:tulip@packages.example",
        "settings.yaml": "wandb:\n  api_key: a81f0c77d2\n",
        **dict.fromkeys(["train.slurm", "env.local", "keys.txt"], f"export WANDB_API_KEY={'a81f' * 10}\n"),
        "Dockerfile": f"ENV WANDB_API_KEY {'a81f' * 10}\n",
        "try.ipynb": json.dumps({"source": [f'os.environ["WANDB_API_KEY"] = "{"a81f" * 10}"']}),
    }
    harmless = {
        ".gitignore": "!.envrc\n",
        ".orchignore": "!*.json\n!wanted.key\n",
        "wanted.key": PRIVATE_KEY,
        "id_rsa.pub": "ssh-rsa AAAA",
        "ca.pem": "-----BEGIN CERTIFICATE-----\nAAAA\n",
        "credentials.py": 'token = os.environ["HF_TOKEN"]  # Like postgres://user:password@host.\npad_token = "x"',
        "names.py": 'VERSION_KEY = "universal_checkpoint_v2"\nHEADER_TOKEN = "X-Access-Token-Header"',
        "rows.json": json.dumps([{"key": "0123456789abcdef01", "token": "Washington1", "answer_key": "item_12345"}]),
        "manual.json": json.dumps(["postgresql://user:password@localhost/db", "AKIA" + "IOSFODNN7EXAMPLE"]),
        "rows.jsonl": json.dumps({"text": HUB_TOKEN}),
        "train.yaml": "pad_token: <pad>\nmax_tokens: 100\ntoken: true\ntext_key: content\nsecrets: [HF_TOKEN]\n",
    }
    assert set(write_and_select(tmp_path / "work", keys | harmless)) == set(harmless)
    (warning,) = plan_launch(tmp_path / "work", "true").warnings
    assert all(name in warning for name in keys) and "wanted.key" not in warning


def test_least_privilege_a_script_that_cannot_be_uploaded_is_refused_before_the_launch(repository):
    work = repository / "a/work"
    write_and_select(work, {"train.py": f"import os\nlogin('{HUB_TOKEN}')\n", "out/run.py": ""})
    with pytest.raises(InputError, match=r"train\.py:2 holds a secret.*!train\.py"):
        plan_launch(work, "python train.py")
    with pytest.raises(InputError, match=r"run\.py, which git ignores"):
        plan_launch(work, "python out/run.py")
    write_and_select(work, {".orchignore": "!train.py\n!out\n"})
    files = plan_launch(work, "python train.py; python out/run.py").folders["workdir"][1]
    assert {work / "train.py", work / "out/run.py"} <= set(files)


@pytest.mark.parametrize(
    ("name", "command", "code"),
    [
        ("data/shard1.txt", "python train.py --data data", ""),
        ("data/shard1.txt", "python train.py data/*.txt", ""),
        ("data/shard1.txt", "python train.py", "load('data/')"),
        ("rows.json", "python train.py", "open('rows.json')"),
        ("lib/helpers.py", "python train.py", "from lib.helpers import load"),
        ("lib/main.py", "python -m lib.main", ""),
    ],
)
def test_least_privilege_a_job_is_not_launched_without_its_data_or_its_modules(tmp_path, name, command, code):
    write_and_select(work := tmp_path / "work", {name: repr(HUB_TOKEN), "train.py": code})
    with pytest.raises(InputError, match=f"{name}:1 holds a secret"):
        plan_launch(work, command)
    write_and_select(work, {".orchignore": name})
    assert not plan_launch(work, command).warnings


def test_least_privilege_key_files_in_a_model_folder_are_not_uploaded(tmp_path):
    model = {"config.json": "{}", "vocab.json": '{"password": "a81f0c77d2"}', "model.safetensors": ""}
    write_and_select(
        tmp_path / "model", model | {"hf_token.txt": "x", "account.json": json.dumps({"key": PRIVATE_KEY})}
    )
    recipe = Recipe(name="job", model=str(tmp_path / "model"), compute={"providers": ["runpod"]})
    uploads = find_uploads(recipe)
    assert {path.name for path in uploads.folders["model"][1]} == set(model)
    assert "account.json, hf_token.txt" in uploads.warnings[0]
