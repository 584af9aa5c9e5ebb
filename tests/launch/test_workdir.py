import pytest

from orchestrator.errors import InputError
from orchestrator.launch import workdir


def sent(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [path.relative_to(folder).as_posix() for path in workdir.files_to_upload(folder)]


def test_ignore_files_apply_as_in_git_and_orchignore_has_the_last_word(tmp_path):
    files = dict.fromkeys(["a.py", "a.bin", "data/x.txt", "src/keep.bin", "src/no.txt", "src/data/y", "wanted.bin"], "")
    files |= {
        ".gitignore": "*.bin\n/data/\n",
        "src/.gitignore": "!keep.bin\nno.txt\n",
        ".orchignore": "!wanted.bin\n.*",
    }
    assert sent(tmp_path, files) == ["a.py", "src/data/y", "src/keep.bin", "wanted.bin"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_ignore_file_as_windows_saves_it(tmp_path, encoding):
    rules = "big.bin\r\n# a comment\r\n!\r\nodd\\\r\n.orchignore\r\n".encode(encoding)
    assert sent(tmp_path, {".orchignore": rules, "big.bin": "", "é b.py": ""}) == ["é b.py"]


def test_environments_stores_and_secrets_stay_behind(tmp_path):
    names = ["train.py", ".env", ".git/HEAD", "any/pyvenv.cfg", "runs/_summaries/a.json", "__pycache__/a.pyc"]
    assert sent(tmp_path, dict.fromkeys(names, "")) == ["train.py"]


def test_links_are_followed_but_not_in_circles(tmp_path):
    (tmp_path / "work").mkdir()
    for name, target in {"lib": "../lib", "loop": ".", "broken": "nowhere", "self": "self"}.items():
        (tmp_path / "work" / name).symlink_to(target)
    assert sent(tmp_path / "work", {"../lib/shared.py": ""}) == ["lib/shared.py"]


def test_a_huge_folder_is_refused_by_its_largest_files(tmp_path):
    with (tmp_path / "model.bin").open("wb") as file:
        file.truncate(3 * workdir.MAX_BYTES)
    with pytest.raises(InputError, match=r"(?s)3.0 GB  model.bin\n.*train.py.*\.orchignore"):
        sent(tmp_path, {"train.py": "pass"})


def test_too_many_files_are_refused_by_their_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(workdir, "MAX_FILES", 5)
    with pytest.raises(InputError, match="6  images"):
        sent(tmp_path, {f"images/{number}.png": "" for number in range(9)})
