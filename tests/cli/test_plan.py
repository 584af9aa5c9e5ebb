"""Tests the table, the JSON and the exit status of `orch plan`, with prices from a file."""

import subprocess
import sys

from tests.planning.builders import LLAMA, row, write
from tests.support import orch, orch_json

ROWS = [
    row("L40S", 0.86, 0.26),
    row("A100-80GB-640GB", 9.28, 4.64, count=8, provider="verda", region="a-region-with-a-very-long-name"),
    row("H100", 2.49, provider="lambda", region="[bold]east[/bold]"),
    row("T4", 0.1),
    row("Z9000", 0.01),
]
KEYS = {"provider", "region", "gpu", "gpu_count", "spot", "usd_per_hour", "hours", "total_usd", "tokens_per_second"}


def test_json_has_the_candidates_best_first_and_the_rejections(tmp_path):
    recipe, prices = write(tmp_path, ROWS)
    document = orch_json("plan", recipe, "--prices", prices, "--project-factor", 3)
    totals = [candidate["total_usd"] for candidate in document["options"]]
    assert totals == sorted(totals)
    assert all(KEYS | {"peak_gib_per_gpu"} <= candidate.keys() for candidate in document["options"])
    assert [(rejection["gpu"], rejection["gpu_count"]) for rejection in document["rejected"]] == [
        ("T4", 1),
        ("Z9000", 1),
    ]
    assert document["project_usd"] == 3 * totals[0]


def test_the_table_and_its_arithmetic_fit_80_columns(tmp_path):
    recipe, prices = write(tmp_path, ROWS)
    text = orch("plan", recipe, "--prices", prices, "--explain", env={"COLUMNS": "80"}).stdout
    assert max(map(len, text.splitlines())) <= 80
    rows = {line.split()[0]: line for line in reversed(text.splitlines()) if line.strip()}
    assert "L40S" in rows["cheapest"]
    assert "8x A100-80GB-640GB" in rows["fastest"]
    assert "within the 12-hour rule" in rows["Market"]
    assert rows["total"].split()[1] == rows["cheapest"].split()[-1]
    assert "lambda/[bol" in text
    assert "unknown GPUs: Z9000" in text


def test_when_nothing_fits_plan_exits_1_and_says_what_would(tmp_path):
    recipe, prices = write(tmp_path, ROWS)
    document = orch_json("plan", recipe, "--prices", prices, "--set", "compute.gpus=T4", code=1)
    assert document["options"] == []
    assert "GiB short" in document["rejected"][0]["why"]
    assert "--set method=qlora: fits 1x T4" in document["error"]


def test_a_bad_price_exits_2_with_its_line(tmp_path):
    recipe, prices = write(tmp_path, [*ROWS, row("L4", "free")])
    assert "prices.csv:7: on_demand_usd_h" in orch("plan", recipe, "--prices", prices, code=2).stderr


def test_a_plan_from_a_price_file_imports_nothing_heavy(tmp_path):
    recipe, prices = write(tmp_path, ROWS, LLAMA | {"checkpoint": {"store": "s3://bucket/runs"}})
    command = [sys.executable, "-X", "importtime", "-m", "orchestrator", "plan", recipe, "--prices", prices]
    result = subprocess.run(command, env={"HOME": str(tmp_path)}, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "pydantic" in imported
    assert not imported & {"torch", "sky", "boto3", "numpy", "huggingface_hub", "tokenizers"}
