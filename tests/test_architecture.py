"""Checks the architecture's rules that import-linter cannot state, such as which module alone may do a thing."""

import re
import tomllib
from pathlib import Path

import grimp
import pytest

ROOT = Path(__file__).parent.parent
SOURCE = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for package in ("orch", "orchestrator", "trainers")
    for path in (ROOT / package).rglob("*.py")
}


@pytest.fixture(scope="module")
def imports():
    return grimp.build_graph("orchestrator", "trainers", include_external_packages=True, cache_dir=None)


def test_every_module_is_in_a_layer(imports):
    (contract,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    layered = {name for layer in contract["layers"] for name in layer.split(" | ")}
    assert imports.find_children("orchestrator") <= layered


@pytest.mark.parametrize("heavy", ["trainers", "torch", "transformers", "deepspeed", "accelerate", "peft"])
def test_the_laptop_side_needs_no_torch(imports, heavy):
    assert not imports.chain_exists("orchestrator", heavy, as_packages=True)


def test_only_the_registry_knows_the_kinds_of_provider(imports):
    inside = {"orchestrator.providers.skypilot", *imports.find_descendants("orchestrator.providers.skypilot")}
    importers = {
        importer for module in (*inside, "sky") for importer in imports.find_modules_that_directly_import(module)
    }
    assert importers - inside == {"orchestrator.providers.registry"}


SITE_CUSTOMIZE = "trainers/session/startup/sitecustomize.py"  # This file may import nothing of ours.
WATCHDOG = "orchestrator/providers/bootstrap/watchdog.py"  # This file runs where orch is not installed.
STORE_CLOCK = "orchestrator/providers/bootstrap/store_clock.py"  # This file runs where orch is not installed.


@pytest.mark.parametrize(
    ("pattern", "owners"),
    [
        (r"(?<!request)\.method\b", ["orchestrator/recipe/schema.py"]),
        (r"Thread\(|ThreadPoolExecutor", ["orchestrator/system/threads.py", STORE_CLOCK, WATCHDOG, SITE_CUSTOMIZE]),
        (r"csv\.reader", ["orchestrator/text/table.py"]),
        (r"utf-16|TextIOWrapper|incrementaldecoder|detect_encoding|guess_bytes", ["orchestrator/text/decoding.py"]),
        (r"new_group\(", ["trainers/runtime/ranks.py"]),
        (r"[=!]= (LOCAL|HOST)\b", []),
    ],
)
def test_a_pattern_occurs_only_in_the_modules_that_own_it(pattern, owners):
    assert sorted(path for path, text in SOURCE.items() if re.search(pattern, text)) == sorted(owners)
