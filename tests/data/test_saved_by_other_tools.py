"""Tests that the same rows give the same tokens, however `datasets`, pandas or a spreadsheet saved them."""

import json
import tempfile
import zipfile
from datetime import datetime
from pathlib import Path

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from orchestrator.data.formats import workbook
from orchestrator.data.preparation import prepare
from orchestrator.messages.errors import InputError
from tests.data.workspace import ROWS, assistant, call, jsonl, result, tool, user

pytestmark = pytest.mark.slow

TOOLS = {
    "tide": (tool("tide", port="string", day="string"), {"port": "Oban", "day": "2031-04-05"}),
    "scale": (tool("scale", factor="number"), {"factor": 2.5}),
    "double": (tool("double", factor="integer", exact="boolean"), {"factor": 2, "exact": False}),
    "label": (tool("label", words="array", style="object"), {"words": ["a b", "it's"], "style": {"bold": True}}),
}
TEXT = st.text(st.sampled_from("ab 1,;'\"\\\n[]{}=\u00e9\U0001f600"), max_size=10).map(lambda text: f"x{text}.")


@st.composite
def conversations(draw):
    messages, names = [user(draw(TEXT))], draw(st.lists(st.sampled_from(list(TOOLS)), max_size=2, unique=True))
    for name in names:
        messages += [assistant(None, tool_calls=[call(name, **TOOLS[name][1])]), result(draw(TEXT))]
    extras = draw(st.fixed_dictionaries({}, optional={"reasoning_content": TEXT}))
    messages.append(assistant(draw(TEXT), **extras))
    if draw(st.booleans()):
        messages += [user(draw(TEXT)), assistant(draw(TEXT), weight=draw(st.sampled_from([0, 1])))]
    return {"messages": messages} | ({"tools": [TOOLS[name][0] for name in names]} if names else {})


PAIRS = st.fixed_dictionaries({"prompt": TEXT, "completion": TEXT}, optional={"system": TEXT, "label": st.just(True)})
AS_MESSAGES = st.builds(lambda a, b: {"prompt": [user(a)], "completion": [assistant(b)]}, TEXT, TEXT)
DOCUMENTS = st.builds(lambda text: {"text": text}, TEXT)
IDS = st.builds(lambda ids: {"input_ids": ids}, st.lists(st.integers(0, 257), min_size=2, max_size=40))
DATA = st.one_of(
    st.lists(kinds, min_size=1, max_size=6)
    for kinds in (conversations(), AS_MESSAGES, st.one_of(conversations(), PAIRS, DOCUMENTS, IDS))
)
EVERY_TOOL = [
    {
        "tools": [definition],
        "messages": [user("Q"), assistant("", tool_calls=[call(name, **arguments)]), result("R"), assistant("A")],
    }
    for name, (definition, arguments) in TOOLS.items()
]


def save_in_every_format(rows, folder):
    """Saves the rows in each way that `datasets` and pandas can, and yields each path."""
    import datasets
    import pandas

    datasets.disable_progress_bars()
    (folder / "clean.jsonl").write_text(jsonl(rows), encoding="utf-8")
    columns = dict.fromkeys(key for row in rows for key in row)
    sets = {
        "listed": datasets.Dataset.from_dict({key: [row.get(key) for row in rows] for key in columns}),
        "loaded": datasets.Dataset.from_json(str(folder / "clean.jsonl"), cache_dir=str(folder / "cache")),
    }
    writers = {}
    for name, dataset in sets.items():
        writers |= {
            f"{name}.jsonl": dataset.to_json,
            f"{name}.csv": dataset.to_csv,
            f"{name}.parquet": dataset.to_parquet,
        }
        writers[name] = dataset.save_to_disk
    writers["splits"] = datasets.DatasetDict(train=sets["listed"], test=sets["listed"]).save_to_disk
    frame = pandas.DataFrame(rows)
    as_json = frame.map(lambda cell: json.dumps(cell) if isinstance(cell, list) else cell)
    writers |= {
        f"{orient}.json": lambda path, orient=orient: frame.to_json(path, orient=orient)
        for orient in ("records", "columns", "index", "split", "table")
    }
    writers |= {
        "pandas.jsonl": lambda path: frame.to_json(path, orient="records", lines=True),
        "pandas.csv": frame.to_csv,
        "pandas.parquet": frame.to_parquet,
        "pandas.feather": frame.to_feather,
        "pandas.xlsx": frame.to_excel,
        "json-in-cells.xlsx": lambda path: as_json.to_excel(path, index=False),
        "through-numpy.csv": lambda path: pandas.read_parquet(folder / "pandas.parquet").to_csv(path),
    }
    for name, write in writers.items():
        write(str(folder / name))
        yield folder / name


def assert_same_in_every_format(workspace, rows):
    folder, expected = Path(tempfile.mkdtemp(dir=workspace.folder)), workspace.prepare(rows, seq_len=4096)
    for path in save_in_every_format(rows, folder):
        prepared = prepare(workspace.recipe(path, seq_len=4096))
        assert prepared.info == expected.info, (path.name, workspace.texts(prepared))


@settings(suppress_health_check=list(HealthCheck), max_examples=10)
@given(DATA)
@example(EVERY_TOOL)
def test_the_file_format_does_not_change_the_prepared_data(workspace, rows):
    assert_same_in_every_format(workspace, rows)


@pytest.mark.long
@settings(suppress_health_check=list(HealthCheck), max_examples=150)
@given(DATA)
def test_the_file_format_does_not_change_the_prepared_data_of_many_more_examples(workspace, rows):
    assert_same_in_every_format(workspace, rows)


def write_workbook(path, **sheets):
    import openpyxl

    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, lines in sheets.items():
        sheet = book.create_sheet(title)
        for line in lines:
            sheet.append(line)
    book.save(path)
    return path


TABLE = [["Prompt", "Completion"], *(list(row.values()) for row in ROWS)]


def test_a_workbook_with_titles_gaps_and_other_sheets_gives_only_its_training_rows(workspace):
    sheets = {
        "About": [["Made in March"]],
        "First": [["My data"], [], *TABLE[:2], [], TABLE[0]],
        "More": [[None, *line] for line in TABLE[:1] + TABLE[2:]],
        "Test": [TABLE[0], ["Held", "out"]],
    }
    prepared = prepare(workspace.recipe(write_workbook(workspace.folder / "a.xlsx", **sheets)))
    assert prepared.info == workspace.prepare(ROWS).info
    assert "hold no training rows: About, Test." in prepared.notes[0]
    assert "left out above it: 'My data'" in prepared.notes[1]


def test_a_workbooks_numbers_dates_and_formulas_read_as_they_were_typed(workspace):
    lines = [TABLE[0], ["a", 4], ["b", 2.5], ["c", datetime(2031, 4, 5)], ["d", "=SUM(A1:A3)"], ["e", "x_x000D_\ny"]]
    typed = 'prompt,completion\na,4\nb,2.5\nc,2031-04-05\nd,=SUM(A1:A3)\ne,"x\ny"\n'
    assert (
        prepare(workspace.recipe(write_workbook(workspace.folder / "a.xlsx", Sheet=lines))).info
        == workspace.prepare(typed, "a.csv").info
    )


def test_a_bad_workbook_is_refused(workspace, monkeypatch):
    with zipfile.ZipFile(workspace.folder / "zip.xlsx", "w") as archive:
        archive.writestr("rows.csv", "text\na\n")
    cut = write_workbook(workspace.folder / "cut.xlsx", Sheet=[["text"], ["x" * 32_767]])
    unknown = write_workbook(workspace.folder / "unknown.xlsx", Sheet=[["Frage", "Antwort"], ["a", "b"]])
    for path, message in {
        workspace.folder / "zip.xlsx": "cannot read this as an Excel workbook",
        cut: ":2: a cell was cut at Excel's limit",
        unknown: ":2: .* columns are: Frage, Antwort",
    }.items():
        with pytest.raises(InputError, match=message):
            prepare(workspace.recipe(path))
    monkeypatch.setattr(workbook, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(InputError, match="a workbook may unpack to"):
        prepare(workspace.recipe(cut))


def test_what_datasets_keeps_beside_its_rows_is_not_read(workspace):
    import datasets

    datasets.Dataset.from_list(ROWS).save_to_disk(workspace.folder / "saved", num_shards=2)
    datasets.load_from_disk(workspace.folder / "saved").map(lambda row: {"completion": "left in a cache file"})
    assert list((workspace.folder / "saved").glob("cache-*.arrow"))
    prepared = prepare(workspace.recipe(workspace.folder / "saved"))
    assert (prepared.info, prepared.notes) == (workspace.prepare(ROWS).info, ())


def test_a_list_that_numpy_cut_short_is_refused(workspace):
    with pytest.raises(InputError, match=r":2: NumPy cut input_ids short"):
        workspace.prepare("input_ids\n[ 1  2  3 ... 7  8  9]\n", "a.csv")
