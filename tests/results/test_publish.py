"""Tests what pushing an export to the hub publishes and removes."""

import json

import pytest

from orchestrator.messages.errors import OrchError
from orchestrator.results.publish import push
from tests.data import fake_hub
from tests.fake_secrets import PRIVATE_KEY


def test_a_push_removes_earlier_model_files_and_keeps_other_folders(tmp_path, monkeypatch):
    (folder := tmp_path / "export").mkdir()
    (folder / "adapter_config.json").write_text("{}")
    earlier = (
        "model-00001-of-00002.safetensors",
        "config.json",
        "special_tokens_map.json",
        "model-v1/model.safetensors",
    )
    with fake_hub.serving(monkeypatch, tmp_path) as hub:
        hub.push("me/tiny", dict.fromkeys(earlier, "old"), private=True)
        push(folder, "me/tiny", "Step 1", public=False)
        *_, files = hub.repos["me/tiny"].commits.values()
        assert set(files) == {"adapter_config.json", "model-v1/model.safetensors"}

        hub.status = 403
        with pytest.raises(OrchError, match=r"hf upload me/tiny .* --private$"):
            push(folder, "me/tiny", "Step 1", public=False)


@pytest.mark.parametrize(
    ("base", "published"),
    [
        ("/home/me/models/gpt2", "./gpt2"),
        ("s3://my-bucket/models/base/", "./base"),
        ("/home/me/.cache/huggingface/hub/models--owner--name/snapshots/0a1b", "owner/name"),
        ("owner/name", "owner/name"),
    ],
)
def test_least_privilege_a_push_publishes_no_location_and_no_key(tmp_path, monkeypatch, base, published):
    (tmp_path / "export/.orch-export-killed").mkdir(parents=True)
    config = json.dumps({"base_model_name_or_path": base})
    for name, text in {"adapter_config.json": config, "deploy[1]": PRIVATE_KEY, ".orch-export-killed/x": ""}.items():
        (tmp_path / "export" / name).write_text(text)
    with fake_hub.serving(monkeypatch, tmp_path) as hub:
        push(tmp_path / "export", "me/tiny", "Step 1", public=True)
        *_, files = hub.repos["me/tiny"].commits.values()
    assert files == {"adapter_config.json": json.dumps({"base_model_name_or_path": published}).encode()}
