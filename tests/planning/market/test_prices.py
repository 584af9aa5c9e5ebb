"""Reading a price file, in the forms that people save it and with the mistakes that they make."""

import pytest

from orchestrator.messages.errors import InputError
from orchestrator.planning.market import prices
from orchestrator.planning.market.gpus import identify_gpu
from orchestrator.planning.market.prices import Listing, read_prices, reference_prices
from tests.planning.builders import HEADER

CLEAN = (
    f'{HEADER}\naws,us-east-1,g5.2xlarge,A10G,1,8,1152,1.212,0.497\nvast,"Tromsø, NO, EU",,RTX4090,4,32,64,1.49,0.00\n'
)
SEMICOLONS = (
    f"{HEADER.replace(',', ';')}\naws;us-east-1;g5.2xlarge;A10G;1;8;1.152;1,212;0,497\n"
    "vast;Tromsø, NO, EU;;RTX4090;4;32;64;1,49;0,00\n"
)
EXPECTED = [
    Listing("aws", "us-east-1", None, "g5.2xlarge", "A10G", 1, 8, 1152, 1.212, 0.497),
    Listing("vast", "Tromsø, NO, EU", None, None, "RTX4090", 4, 32, 64, 1.49, None),
]
SPELLINGS = {
    "clean": CLEAN.encode(),
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "bare cr": CLEAN.replace("\n", "\r").encode(),
    "utf-16": CLEAN.encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "decimal commas": SEMICOLONS.encode(),
    "excel's hint": f"sep=;\n{SEMICOLONS}".encode(),
    "title and blank rows": f"GPU prices,,,\n\n{CLEAN},,,,,,,,\n\n".encode(),
    "header in words": CLEAN.replace("gpu_count", " GPU Count ").replace("provider", "PROVIDER").encode(),
    "as money": CLEAN.replace("1.49", "$1.49").replace("1152", '"1,152"').replace("0.00", "N/A").encode(),
    "no last cell": CLEAN.replace(",0.00", "").encode(),
    "floats and capitals": CLEAN.replace("A10G,1,", "A10G,1.0,").replace("aws", "AWS").encode(),
    "comments": CLEAN.replace("\nvast", "\n# dear, slow, far, old, hot, loud, small, late, odd, gone\nvast").encode(),
    "a space before a quote": CLEAN.replace(',"', ', "').encode(),
    "windows-1252 dashes": CLEAN.replace("0.00", "\u2013").encode("cp1252"),
    "another column": CLEAN.replace("\n", ",note\n").encode(),
}


@pytest.mark.parametrize("content", SPELLINGS.values(), ids=SPELLINGS)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, content):
    (tmp_path / "p.csv").write_bytes(content)
    assert read_prices(tmp_path / "p.csv") == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("1.49", "cheap"), r"p\.csv:3: on_demand_usd_h must be a number.*'cheap'"),
        (CLEAN.replace("1.49", "-1"), r"p\.csv:3: on_demand_usd_h must be a number that is not negative"),
        (CLEAN.replace("1.49", "inf"), r"p\.csv:3: on_demand_usd_h must be a number"),
        (CLEAN.replace("1.49", "€1.49"), r"p\.csv:3: on_demand_usd_h must be a number"),
        (CLEAN.replace("1.49,0.00", ","), r"p\.csv:3: .* both empty"),
        (CLEAN.replace("A10G,1,", "A10G,0.5,"), r"p\.csv:2: gpu_count must be a whole number"),
        (CLEAN.replace("A10G", ""), r"p\.csv:2: gpu is missing"),
        (CLEAN.replace('"', ""), r"p\.csv:3: this row has 11 cells, but the header has 9"),
        (CLEAN.replace('EU"', "EU"), r"p\.csv:3: a quoted cell that starts here is not closed"),
        (CLEAN.replace("gpu_count", "cards"), r"p\.csv:1: the header has no column gpu_count"),
        (CLEAN.replace("spot_usd_h", "spot_usd"), r"p\.csv:1: spot_usd is not a column.*Did you mean spot_usd_h"),
        (CLEAN.replace("vcpus", "gpu"), r"p\.csv:1: the column gpu appears twice"),
        ("provider;gpu;gpu_count;on_demand_usd_h\naws;L4;1;1,212\n", r"p\.csv:2: .*could be a fraction or thousands"),
        (HEADER, "no prices under the header"),
        ("", "the header has no column provider"),
        ("PK\x03\x04\x00", "an Excel workbook"),
    ],
)
def test_a_bad_file_is_refused_with_line_and_cause(tmp_path, content, message):
    (tmp_path / "p.csv").write_text(content, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        read_prices(tmp_path / "p.csv")


def test_a_missing_or_huge_file_is_refused(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="cannot read the prices"):
        read_prices(tmp_path / "p.csv")
    (tmp_path / "p.csv").write_text(CLEAN, encoding="utf-8")
    monkeypatch.setattr(prices, "MAX_BYTES", 100)
    with pytest.raises(InputError, match="at most"):
        read_prices(tmp_path / "p.csv")


def test_reference_prices_name_known_gpus_and_no_real_provider():
    assert all(identify_gpu(row) and row.provider == "reference" for row in reference_prices())
