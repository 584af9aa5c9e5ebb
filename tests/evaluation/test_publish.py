import pytest

from orchestrator.errors import OrchError
from orchestrator.manage.publish import push
from tests.data import fake_hub


def test_a_push_removes_what_would_be_loaded_and_keeps_other_folders(tmp_path, monkeypatch):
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
