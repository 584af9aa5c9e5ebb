"""Tests that small files which expand hugely are refused before they use the memory, and ordinary files are read."""

import bz2
import gzip
import json
import re
import shutil
import struct
import tracemalloc
import zipfile

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from orchestrator.data.formats import read_rows
from orchestrator.messages.errors import InputError
from orchestrator.models.weights import WeightFiles
from orchestrator.recipe import document
from orchestrator.runs.records.codec import DamagedRecord
from orchestrator.runs.records.layout import AttemptKeys
from orchestrator.runs.streams.metrics import read_metrics
from orchestrator.storage.open import open_store
from orchestrator.text import expansion
from tests.data.workspace import ROWS, DataWorkspace, jsonl

TOO_MUCH = r"unpacks to over .* The limit is (500|5,000) times"
TOO_LONG = "this row has over 16,000,000 characters"
TABLE = [["prompt", "completion"], *(list(row.values()) for row in ROWS)]
POOLS = []  # A pool must outlive whatever it has allocated.
SHEET = "xl/worksheets/sheet1.xml"


def rows_in(path):
    return read_rows(path, path.name, lambda names: not {"prompt", "text"}.isdisjoint(names), lambda note: None)


def assert_refused(path, message, max_bytes=100_000_000):
    """Asserts that the file is refused within 5,000 rows and `max_bytes` of memory, Arrow's included."""
    before, pool, seen = pa.default_memory_pool(), pa.proxy_memory_pool(pa.default_memory_pool()), 0
    POOLS.append(pool)
    pa.set_memory_pool(pool)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            for _ in rows_in(path):
                assert (seen := seen + 1) < 5000
        assert tracemalloc.get_traced_memory()[1] + pool.max_memory() < max_bytes
    finally:
        tracemalloc.stop()
        pa.set_memory_pool(before)


@pytest.mark.parametrize(("name", "compress"), [("a.jsonl.gz", gzip.compress), ("a.jsonl.zst", zstandard.compress)])
@pytest.mark.parametrize("filler", [jsonl([{"text": "a" * 9000}]), "\n"], ids=["rows", "blank lines"])
def test_a_compressed_stream_is_measured_as_soon_as_it_expands_too_much(workspace, name, compress, filler, monkeypatch):
    monkeypatch.setattr(expansion, "ALWAYS_ALLOWED_BYTES", 10_000_000)
    block = (filler * (4_000_000 // len(filler))).encode()
    assert_refused(workspace.write(compress(block) * 30, name), TOO_MUCH)


def test_measuring_a_file_that_is_within_its_limit_loses_none_of_it(workspace):
    rows = [{"text": f"{number}" + "a" * 100_000} for number in range(100)]
    path = workspace.write(zstandard.compress(jsonl(rows).encode()), "a.jsonl.zst")
    assert [row.fields for row in rows_in(path)] == rows
    pq.write_table(
        pa.Table.from_pylist(rows), path := workspace.folder / "a.parquet", row_group_size=30, compression="zstd"
    )
    assert [row.fields for row in rows_in(path)] == rows
    assert [row.fields for row in rows_in(workspace.write(gzip.compress(path.read_bytes()), "a.parquet.gz"))] == rows


def test_a_bzip2_file_is_refused_with_the_name_of_its_compression(workspace):
    assert_refused(workspace.write(bz2.compress(b"{}"), "a.jsonl"), "compressed with bzip2")


def dictionary_array(text, count):
    """Returns an array of `count` references to one dictionary entry."""
    return pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), [text])


def as_one_list(items):
    return pa.LargeListArray.from_arrays([0, len(items)], items)


def string_view_array(text, count):
    """Returns an array of `count` views of one buffer."""
    views = struct.pack("<i4sii", len(text), text[:4], 0, 0) * count
    return pa.Array.from_buffers(pa.string_view(), count, [None, pa.py_buffer(views), pa.py_buffer(text)])


def write_arrow(path, column, opener=pa.ipc.new_stream, **options):
    table = pa.table({"text": column})
    with opener(str(path), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table)
    return path


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (lambda: dictionary_array("a" * 100_000, 20_000), TOO_MUCH),
        (lambda: as_one_list(dictionary_array("a" * 100_000, 20_000)), TOO_LONG),
        (lambda: dictionary_array("a" * 17_000_000, 64), TOO_LONG),
    ],
)
def test_a_dictionary_counts_after_expansion(workspace, column, message):
    assert_refused(write_arrow(workspace.folder / "a.arrow", column()), message)
    pq.write_table(pa.table({"text": column()}), workspace.folder / "a.parquet", store_schema=False, compression="zstd")
    assert_refused(workspace.folder / "a.parquet", message, 350_000_000)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (lambda: pa.RunEndEncodedArray.from_arrays([20_000], ["a" * 100_000]), TOO_MUCH),
        (lambda: pa.RunEndEncodedArray.from_arrays([2 * 10**9], ["a"]), TOO_MUCH),
        (lambda: as_one_list(pa.RunEndEncodedArray.from_arrays([20_000], ["a" * 100_000])), TOO_LONG),
        (lambda: as_one_list(string_view_array(b"a" * 100_000, 20_000)), TOO_LONG),
        (lambda: as_one_list(pa.ListViewArray.from_arrays([0] * 9999, [9999] * 9999, ["a"] * 9999)), TOO_LONG),
        (lambda: as_one_list(pa.Array.from_buffers(pa.null(), 10**8, [None])), TOO_LONG),
    ],
)
def test_arrows_runs_views_and_nulls_count_after_expansion(workspace, column, message):
    assert_refused(write_arrow(workspace.folder / "a.arrow", column()), message)


@pytest.mark.parametrize("opener", [pa.ipc.new_stream, pa.ipc.new_file])
def test_arrows_compressed_buffers_are_measured_before_they_are_unpacked(workspace, opener, monkeypatch):
    path = write_arrow(workspace.folder / "a.arrow", pa.array(["a" * 1000] * 20_000), opener, compression="zstd")
    monkeypatch.setattr(expansion, "MAX_RATIO", 50)
    assert sum(1 for _ in rows_in(path)) == 20_000
    monkeypatch.setattr(expansion, "ALWAYS_ALLOWED_BYTES", 3_000_000)
    assert_refused(path, "unpacks to over", 1_000_000)


def test_parquets_runs_are_measured_from_its_footer(workspace):
    pq.write_table(
        pa.table({"text": as_one_list(pa.array(np.zeros(5_000_000, np.int64)))}), workspace.folder / "a.parquet"
    )
    assert_refused(workspace.folder / "a.parquet", TOO_LONG, 1_000_000)
    pq.write_table(
        pa.table({"text": dictionary_array("a", 3_000_000)}), workspace.folder / "b.parquet", row_group_size=10**7
    )
    assert_refused(workspace.folder / "b.parquet", TOO_MUCH)


def test_parquets_shared_prefixes_are_unpacked_a_few_rows_at_a_time(workspace):
    table = pa.table({"text": pa.chunked_array([pa.array(["ab c" * 1_000_000])] * 256)})
    options = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY", "write_statistics": False}
    pq.write_table(table, workspace.folder / "a.parquet", compression="zstd", data_page_size=1 << 30, **options)
    assert_refused(workspace.folder / "a.parquet", TOO_MUCH, 1_000_000_000)


def test_short_rows_of_parquet_may_share_a_long_prompt(workspace, monkeypatch):
    monkeypatch.setattr(expansion, "ALWAYS_ALLOWED_BYTES", 1_000_000)
    columns = {
        "system": dictionary_array("Be brief. " * 800, 4000),
        "prompt": [f"{n * 7919} plus 1?" for n in range(4000)],
    }
    pq.write_table(pa.table(columns), path := workspace.folder / "a.parquet", store_schema=False, compression="zstd")
    assert path.stat().st_size * expansion.MAX_RATIO < 8000 * 4000
    assert sum(1 for _ in rows_in(path)) == 4000


def test_parquets_types_read_the_same_through_a_dictionary(workspace):
    columns = {
        "text": pa.array(["a", None], pa.large_string()),
        "json": pa.array(['{"a": 1}', "[2]"], pa.json_()),
        "nested": pa.array([[{"role": "user", "name": None}], [{"role": "tool", "name": "b"}]]),
        "map": pa.array([[("k", "v")], None], pa.map_(pa.string(), pa.string())),
        "bytes": pa.array([b"\xff", b""]),
    }
    pq.write_table(pa.table(columns), workspace.folder / "a.parquet")
    assert [list(row.fields.values()) for row in rows_in(workspace.folder / "a.parquet")] == [
        ["a", {"a": 1}, [{"role": "user"}], {"k": "v"}, b"\xff"],
        [None, [2], [{"role": "tool", "name": "b"}], None, b""],
    ]


def write_workbook(path, lines=TABLE, far_cells=(), **edits):
    """Writes a workbook. Each of `edits` is a function that changes the XML of the `sheet` or of the `styles`."""
    book = openpyxl.Workbook()
    for line in lines:
        book.active.append(line)
    for cell in far_cells:
        book.active[cell].font = openpyxl.styles.Font(bold=True)
    book.save(path)
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in parts.items():
            edit = edits.get({SHEET: "sheet", "xl/styles.xml": "styles"}.get(name))
            archive.writestr(name, edit(text) if edit else text)
    return path


def test_a_formatted_far_cell_adds_no_columns_and_no_rows(workspace):
    path = write_workbook(workspace.folder / "a.xlsx", far_cells=["XFD1", "XFD2", "XFD3", "A1048576"])
    assert [row.fields for row in rows_in(path)] == ROWS


def test_a_filled_far_cell_adds_one_column(workspace):
    path = write_workbook(workspace.folder / "a.xlsx", [TABLE[0], {"A": "a", "B": "b", "XFD": "note"}])
    assert [row.fields for row in rows_in(path)] == [{"prompt": "a", "completion": "b", "column 16384": "note"}]


def with_rows(rows):
    return lambda xml: xml.replace("</sheetData>", f"{rows}</sheetData>")


def with_shared_text(path, text):
    """Adds a table of shared strings that holds `text` to the workbook, and returns its path."""
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    kind = "application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
    listed = f'<Override PartName="/xl/texts.xml" ContentType="{kind}"/>'
    parts["[Content_Types].xml"] = parts["[Content_Types].xml"].replace("<Override", f"{listed}<Override", 1)
    namespace = re.search('xmlns="[^"]*"', parts[SHEET])[0]
    parts["xl/texts.xml"] = f"<sst {namespace}>{f'<si><t>{text}</t></si>' * 9}</sst>"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"sheet": with_rows('<row r="2000000"><c><v>1</v></c></row>')}, "row number past 1,048,576"),
        ({"sheet": with_rows('<row><c r="ZZZ5"><v>1</v></c></row>')}, "past column 16,384"),
        ({"sheet": with_rows("<row>" + '<c t="s"><v>0</v></c>' * 1000 + "</row>")}, TOO_LONG),
        ({"sheet": with_rows(("<row>" + '<c t="s"><v>0</v></c>' * 20 + "</row>") * 600)}, TOO_MUCH),
        ({"styles": lambda xml: xml.replace("</styleSheet>", "<a/>" * 2_000_000 + "</styleSheet>")}, "XML tags"),
        ({"sheet": lambda xml: '<!DOCTYPE a [<!ENTITY b "c">]>' + xml}, "XML entities"),
    ],
)
def test_a_workbook_counts_after_expansion(workspace, edits, message):
    assert_refused(with_shared_text(write_workbook(workspace.folder / "a.xlsx", **edits), "a" * 30_000), message)


def test_a_header_of_one_name_many_times_has_short_names(workspace):
    (row,) = rows_in(workspace.write("text" + ",a" * 1000 + "\nb" + ",c" * 1000 + "\n", "a.csv"))
    assert len(row.fields) == 1001 and max(map(len, row.fields)) < 20


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", [{"text": "a b"} | dict.fromkeys(map(str, range(20_001)), 1)], "over 20,000 columns"),
        ("a.jsonl", [{"text": "a" + "\u0301\u0316" * 600}], "over 1,000 accents"),
        ("a.txt", "a" + "\u0301\u0316" * 600, "over 1,000 accents"),
        ("a.json", json.dumps({"columns": ["text", "a" * 400_000], "data": [["a", 1]] * 1000}), TOO_MUCH),
    ],
    ids=["columns", "accents", "accents in text", "long names"],
)
def test_a_row_that_costs_more_than_its_length_is_refused(workspace, name, content, message):
    with pytest.raises(InputError, match=message):
        workspace.prepare(content, name)


BACKTRACKING = {"type": "Split", "pattern": {"Regex": r"(.*)*(.*)*\d{9}"}, "behavior": "Isolated", "invert": False}
DOUBLING = {"type": "Replace", "pattern": {"String": "q"}, "content": "qq"}


@pytest.mark.parametrize(
    ("file", "edit", "message"),
    [
        ("tokenizer.json", lambda d: d.update(normalizer={"type": "Sequence", "normalizers": [DOUBLING] * 12}), "long"),
        ("tokenizer.json", lambda d: d["model"]["vocab"].update(far=20_000_000), "token id of 20,000,000"),
        ("tokenizer.json", lambda d: d.update(pre_tokenizer=BACKTRACKING), "retry-limit"),
        ("tokenizer_config.json", lambda d: d.update(padding=" " * 20_000_000), "too big"),
    ],
)
def test_a_tokenizer_that_would_use_too_much_time_or_memory_is_refused(workspace, file, edit, message):
    model = shutil.copytree(workspace.model, workspace.folder / "model")
    edit(settings := json.loads((model / file).read_text()))
    (model / file).write_text(json.dumps(settings))
    with pytest.raises(InputError, match=message):
        DataWorkspace(workspace.folder, model).prepare(ROWS)


@pytest.mark.parametrize("shape", [[10**100] * 1000, [1e999], [-1]])
def test_a_safetensors_header_with_absurd_numbers_is_damaged(tmp_path, shape):
    header = json.dumps({"a": {"dtype": "F32", "shape": shape, "data_offsets": [0, 4]}}).encode()
    (tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))
    with pytest.raises(InputError, match="is no safetensors file"):
        WeightFiles(str(tmp_path), None).tensors()


MERGES = "".join(f"  - &m{n + 1} {{<<: [*m{n}, *m{n}]}}\n" for n in range(40))


@pytest.mark.parametrize(
    "text",
    [f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 1000}]", f"a: 1\na:\n  - &m0 {{k: v}}\n{MERGES}"],
    ids=["a long text", "under a duplicate key"],
)
def test_yamls_aliases_count_after_expansion(text):
    with pytest.raises(InputError, match="with its aliases expanded"):
        document.parse(text, "recipe.yaml")


def test_stored_metrics_count_after_expansion(tmp_path):
    store, keys, size = open_store(str(tmp_path)), AttemptKeys("job", "000001-abcdef"), 8_000_000
    store.put(keys.spec, b"{}")
    chunk = zstandard.compress(bytes(size))
    for start in range(0, 40 * size, size):
        store.put(f"{keys.metrics}steps/{start + size:014d}-{start:014d}.zst", chunk)
    with pytest.raises(DamagedRecord, match="unpacks to over its limit"):
        read_metrics(store, "job")
