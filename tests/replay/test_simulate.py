"""`orch simulate`, and how it reads a folder of traces."""

import numpy as np
import pytest

from orchestrator.messages.errors import InputError
from orchestrator.replay.traces import load
from tests.support import orch, orch_json

FILES = {
    "zones.csv": "zone,region,continent,on_demand_usd_h\nnorth-a,north,eu,10\nsouth-a,south,eu,12.5\n",
    "spot.csv": "seconds,north-a,south-a\n0,2.5,3\n1800,2.5,3\n3600,,3\n5400,,3\n7200,,3\n9000,2,\n",
    "cases.csv": (
        "group,zones,start_h,work_h,deadline_h,cold_start_h,checkpoint_gb,rival_usd\n"
        "[bold]easy,north-a south-a,0,0.75,3,0.25,50,4\n"
        "hopeless,south-a,0.5,2,2,0.25,50,\n"
    ),
}


def write(folder, change=lambda name, text: text.encode()):
    """Writes the files of a small trace into a folder, each through `change`, and returns the folder."""
    for name, text in FILES.items():
        (folder / name).write_bytes(change(name, text))
    return folder


def test_json_has_each_case_in_order(tmp_path):
    document = orch_json("simulate", "--traces", write(tmp_path))
    assert [(case["usd"], case["met_deadline"], case["optimum_usd"]) for case in document["cases"]] == [
        (2.5, True, 2.5),
        (2.25 * 12.5, False, 2.25 * 12.5),
    ]
    assert orch_json("simulate", "--traces", tmp_path, "--market", "on-demand")["cases"][0]["usd"] == 10


def test_the_table_sets_published_costs_beside_ours(tmp_path):
    lines = [line.split() for line in orch("simulate", "--traces", write(tmp_path)).stdout.splitlines()]
    assert ["rival", "(published)", "$4.00", "1.600"] in lines and ["on-demand", "$10.00", "4.000"] in lines


@pytest.mark.slow
def test_a_case_can_be_plotted(tmp_path):
    plot = tmp_path / "case.svg"
    assert "Add --case" in orch("simulate", "--traces", write(tmp_path), "--plot", plot, code=2).stderr
    orch("simulate", "--traces", tmp_path, "--case", 1, "--plot", plot)
    assert "$2.50, deadline met" in plot.read_text()


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace(",", "\t").encode("utf-16"),
        lambda text: text.replace(",", ";").replace(".", ",").encode(),
        lambda text: ("Exported \xe9\n\n" + text.replace("\n", ",,\n,,\n").replace(",", " , ")).encode("cp1252"),
        lambda text: (text.partition("\n")[0].upper() + "\n" + text.partition("\n")[2].strip()).encode(),
    ],
)
def test_files_as_spreadsheets_save_them_read_the_same(tmp_path, saved):
    clean, cases = load(write(tmp_path))
    trace, same = load(write(tmp_path, lambda _, text: saved(text)))
    assert (trace.tick_h, trace.zones, same) == (0.5, clean.zones, cases)
    np.testing.assert_array_equal(trace.spot_usd_per_hour, clean.spot_usd_per_hour)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("zones.csv", ",continent", "", "zones.csv:1: the header has no column continent"),
        ("zones.csv", "south-a", "north-a", "zones.csv:3: zone north-a is listed twice"),
        ("zones.csv", "south,eu", "north,us", "zones.csv:3: region north is in us here"),
        ("zones.csv", "12.5", "-1", "zones.csv:3: on_demand_usd_h is -1, and must be above 0"),
        ("spot.csv", "south-a", "south-b", "spot.csv:1: column south-b is not in zones.csv. Did you mean south-a"),
        ("spot.csv", "1800,2.5", "1800,nan", "spot.csv:3: north-a is 'nan'"),
        ("spot.csv", "3600,,3", "3600,3", "spot.csv:4: this row has 2 cells, but the header has 3"),
        ("spot.csv", "3600,,3", "3600,2,5,3", "spot.csv:4: this row has 4 cells"),
        ("spot.csv", "5400", "3600", "spot.csv:5: seconds must increase"),
        ("spot.csv", "5400,,3\n", "", "spot.csv:5: ticks must be even"),
        ("spot.csv", "9000", '"9000', "spot.csv:7: a quoted cell"),
        ("cases.csv", "hopeless,south-a", "hopeless,west", "cases.csv:3: zone west has no column"),
        ("cases.csv", "0.5,2,2", "5,2,2", "cases.csv:3: the deadline falls at hour 7, and spot.csv ends at hour 3"),
        ("cases.csv", "0.75", "", "cases.csv:2: work_h is empty"),
        ("cases.csv", "0.75", "1e9", "cases.csv:2: this case spans 2,000,000,000 ticks"),
        ("cases.csv", FILES["cases.csv"], "", "cases.csv:1: the header has no column group"),
    ],
)
def test_a_fault_is_named_by_file_line_and_cause(tmp_path, name, old, new, message):
    with pytest.raises(InputError, match=message):
        load(write(tmp_path, lambda file, text: (text.replace(old, new) if file == name else text).encode()))
