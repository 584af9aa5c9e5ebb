"""Tests that images are read however people store them, and that whatever is wrong with one is named with its row."""

import base64
import csv
import io
import json
import shutil
import struct
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from PIL import ExifTags, Image

from orchestrator.data.images.decoding import decode, upright_size
from orchestrator.data.measurement import estimate_size
from orchestrator.data.preparation import Inputs, prepare, repair_data, upload
from orchestrator.data.prepared import image_packs, shards
from orchestrator.data.remote import _decode_chunk, _encode_chunk
from orchestrator.data.row_view import view_row
from orchestrator.data.tokenizing.objective_encoders import encoder_for
from orchestrator.data.tokenizing.stream import rows_of
from orchestrator.data.tokenizing.tokenizer import load_tokenizer
from orchestrator.evaluation.prompts import build_request
from orchestrator.messages.errors import InputError, OrchError
from orchestrator.recipe.schema import Recipe
from orchestrator.storage.open import open_store
from tests.data.workspace import DataWorkspace, assistant, jsonl, user
from tests.vision import as_file, message, picture, write_vision_model
from trainers.train.batches import examples_of

ONE, TWO = as_file(picture(1)), as_file(picture(2, (40, 90)))
ANSWER = assistant("A cat.")


def data_url(content):
    return "data:image/png;base64," + base64.b64encode(content).decode()


def asking(*parts):
    return {
        "messages": [
            user([{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]),
            ANSWER,
        ]
    }


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_vision_model("qwen3_vl", tmp_path_factory.mktemp("qwen"))


@pytest.fixture
def images(tmp_path, qwen):
    """Returns a workspace with a model that reads images, and with the files one.png and pics/two.png."""
    workspace = DataWorkspace(tmp_path, qwen)
    workspace.write(ONE, "one.png")
    workspace.write(TWO, "pics/two.png")
    return workspace


def contents(workspace, prepared, held_out=False):
    """Returns each example's tokens, trained flags and pixels, in a fixed order."""
    reader = workspace.reader(prepared)
    batch = reader.eval(0, 10**6) if held_out else reader.batch(1, prepared.info.sequences, 0)
    return sorted(
        (one.tokens.tolist(), one.trained.tolist(), [decode(reader.image(image)).tobytes() for image in one.images])
        for one in examples_of(batch)
    )


def pixels_of(workspace, content, name="it.png", **data):
    workspace.write(content, name)
    prepared = workspace.prepare([{"image": name, "prompt": "What?", "completion": "It."}], **data)
    reader = workspace.reader(prepared)
    return reader.image(reader.batch(1, 1, 0)[0].images[0][0])


CLEAN = {"messages": [message("user", None, "And ", None, "What?"), ANSWER], "images": ["one.png", "pics/two.png"]}
MARKED = "<image>And <image>What?"
SAME_ROWS = {
    "LLaMA-Factory": {"messages": [user(MARKED), ANSWER], "images": ["one.png", "pics/two.png"]},
    "ShareGPT": {
        "conversations": [{"from": "human", "value": MARKED}, {"from": "gpt", "value": "A cat."}],
        "image": ["./one.png", "pics\\two.png"],
    },
    "Alpaca": {"instruction": MARKED, "input": "", "output": "A cat.", "images": [data_url(ONE), data_url(TWO)]},
    "numbered": {
        "question": MARKED,
        "answer": "A cat.",
        "image_2": "pics/two.png",
        "image_1": "one.png",
        "image_3": None,
    },
    "OpenAI": asking(
        {"type": "image_url", "image_url": {"url": data_url(ONE), "detail": "high"}},
        "And ",
        {"type": "input_image", "image_url": data_url(TWO)},
        "What?",
    ),
    "transformers": asking(
        {"type": "image", "path": "one.png"}, "And ", {"type": "image", "image": "pics/two.png"}, "What?"
    ),
    "Anthropic": asking(
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data_url(ONE).split(",")[1]}},
        "And ",
        {"image": "pics/two.png"},
        "What?",
    ),
    "Ollama": {"messages": [user(MARKED) | {"images": [base64.b64encode(x).decode() for x in (ONE, TWO)]}, ANSWER]},
    "some in parts": asking({"type": "image"}, "And ", {"type": "image", "url": "pics/two.png"}, "What?")
    | {"image": "one.png"},
    "indices": asking({"type": "image", "index": 1}, "And ", {"type": "image", "index": 0, "text": None}, "What?")
    | {"images": ["pics/two.png", "one.png"]},
    "text in the same part": asking({"image": "one.png", "text": "And "}, {"image": "pics/two.png", "text": "What?"}),
    "other images beside": asking({"image": "one.png"}, "And ", {"image": "pics/two.png"}, "What?")
    | {"thumbnails": [data_url(TWO)] * 2},
    "names beside": asking({"image": "one.png"}, "And ", {"image": "two.png"}, "What?") | {"images": CLEAN["images"]},
    "Alpaca's input": {"instruction": MARKED, "input": [data_url(ONE), data_url(TWO)], "output": "A cat."},
    "another name": {"prompt": MARKED, "completion": "A cat.", "scans": ["one.png", "pics/two.png"]},
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_every_convention_gives_the_same_data(images, name):
    clean, prepared = images.prepare([CLEAN], "clean.jsonl"), images.prepare([SAME_ROWS[name]])
    assert prepared.info.fingerprint == clean.info.fingerprint
    assert not prepared.notes
    ((_, _, pixels),) = contents(images, prepared)
    assert pixels == [picture(1).tobytes(), picture(2, (40, 90)).tobytes()]


def test_tables_and_the_image_columns_of_datasets_give_the_same_data(images):
    import datasets

    clean, paths = images.prepare([CLEAN]).info.fingerprint, [str(images.folder / name) for name in CLEAN["images"]]
    csv.writer(table := io.StringIO()).writerows([("prompt", "completion", "images"), (MARKED, "A cat.", str(paths))])
    assert images.prepare(table.getvalue(), "rows.csv").info.fingerprint == clean
    row = {"prompt": MARKED, "completion": "A cat.", "images": [{"bytes": x, "path": "gone.png"} for x in (ONE, TWO)]}
    saved = datasets.Dataset.from_list([row]).cast_column("images", [datasets.Image()])
    saved.to_parquet(images.folder / "rows.parquet")
    saved.save_to_disk(images.folder / "saved")
    for name in ("rows.parquet", "saved"):
        assert prepare(images.recipe(images.folder / name)).info.fingerprint == clean


def test_rows_with_and_without_images_mix_in_one_parquet_file(images):
    rows = [
        {"prompt": "What?", "completion": str(n), "image": {"bytes": x} if x else None}
        for n, x in enumerate((ONE, None, TWO))
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path := images.folder / "rows.parquet")
    prepared = prepare(images.recipe(path))
    assert (prepared.info.sequences, prepared.info.images.shown) == (1, 2)
    assert sorted(len(pixels) for _, _, pixels in contents(images, prepared)) == [0, 1, 1]


def test_images_without_marks_come_before_the_first_question_and_plain_text_is_their_caption(images):
    rows = [{"prompt": "What?", "completion": "A cat.", "image": "one.png"}, {"file_name": "one.png", "text": "A dog."}]
    shown = (
        "<|im_start|>user\n<|vision_start|>"
        + "<|image_pad|>" * 4
        + "<|vision_end|>{}<|im_end|>\n<|im_start|>assistant\n"
    )
    assert images.texts(images.prepare(rows)) == [
        shown.format("") + "[[A dog.<|im_end|>]]\n",
        shown.format("What?") + "[[A cat.<|im_end|>]]\n",
    ]


def test_a_tools_result_may_have_an_image(images):
    call = assistant("", tool_calls=[{"name": "look", "arguments": {}}])
    result = {"role": "tool", "content": [{"type": "text", "text": "Seen:"}, {"type": "image", "path": "one.png"}]}
    (text,) = images.texts(images.prepare([{"messages": [user("Look."), call, result, ANSWER]}]))
    assert "<tool_response>\nSeen:<|vision_start|><|image_pad|>" in text


def test_orch_data_shows_where_images_stand_and_what_they_cost(images):
    (example,) = view_row(images.recipe(images.write([CLEAN])), "1").examples
    shown = "<|vision_start|>[image 1: 64 x 64 pixels, 4 tokens]<|vision_end|>And <|vision_start|>[image 2: 64 x 96"
    assert shown in example[0][0]
    assert images.prepare([CLEAN]).summary.example == example


def with_exif(**tags):
    exif = Image.Exif()
    exif.update({ExifTags.Base[name]: value for name, value in tags.items()})
    return exif


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(
    ("orientation", "turn"), [(1, None), (2, "FLIP_LEFT_RIGHT"), (6, "ROTATE_90"), (8, "ROTATE_270")]
)
def test_exif_rotation_is_honoured_and_no_other_metadata_is_stored(images, kind, orientation, turn):
    upright = picture(3, (160, 96))
    turned = upright.transpose(Image.Transpose[turn]) if turn else upright
    exif = with_exif(Orientation=orientation, Artist="a private name")
    content = (
        as_file(turned, kind, exif=exif, quality=100, lossless=True)
        if kind != "TIFF"
        else as_file(turned, kind, exif=exif)
    )
    assert b"a private name" in content
    stored = pixels_of(images, content)
    assert b"private" not in stored
    assert upright_size(content) == upright_size(stored) == decode(stored).size == upright.size
    assert np.abs(np.asarray(decode(stored), int) - np.asarray(upright)).mean() < 6
    assert decode(stored) == decode(content)


def test_a_jpeg_is_stored_without_being_compressed_again_and_without_what_follows_it(images):
    content = as_file(picture(3), "JPEG", progressive=True)
    assert pixels_of(images, content + b"ftypmp42 a motion photo's video") == content


def _palette_with_transparency():
    image = Image.new("P", (64, 64), 0)
    image.putpalette([255, 0, 0])
    return as_file(image, transparency=0)


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (as_file(Image.new("RGBA", (64, 64), (0, 0, 0, 0))), (255, 255, 255)),
        (as_file(Image.new("RGBA", (64, 64), (200, 0, 0, 128)), "WEBP", lossless=True), (227, 127, 127)),
        (as_file(Image.new("LA", (64, 64), (0, 0))), (255, 255, 255)),
        (_palette_with_transparency(), (255, 255, 255)),
        (as_file(Image.new("L", (64, 64), 90), "JPEG"), (90, 90, 90)),
        (as_file(Image.new("1", (64, 64), 1), "BMP"), (255, 255, 255)),
        (as_file(Image.new("I;16", (64, 64), 90 * 257)), (90, 90, 90)),
        (as_file(Image.new("I;16", (64, 64), 90 * 257), "TIFF"), (90, 90, 90)),
        (as_file(Image.new("CMYK", (64, 64), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (as_file(Image.new("CMYK", (64, 64), (255, 0, 0, 0)), "TIFF"), (0, 255, 255)),
        (as_file(Image.new("RGB", (64, 64), (0, 0, 255)), "GIF"), (0, 0, 255)),
    ],
    ids=lambda value: None if isinstance(value, tuple) else Image.open(io.BytesIO(value)).mode,
)
def test_transparency_greyscale_and_cmyk_look_as_they_do_in_a_viewer(images, content, colour):
    assert decode(pixels_of(images, content)).getpixel((5, 5)) == pytest.approx(colour, abs=2)


def test_a_large_image_is_scaled_down_by_default_and_to_the_limit(images):
    noise = as_file(Image.fromarray(np.random.default_rng(0).integers(0, 256, (1200, 1600, 3), np.uint8)), "BMP")
    assert decode(pixels_of(images, noise, seq_len=2048)).size == (1152, 864)
    assert decode(pixels_of(images, noise, max_image_pixels=50_000)).size == (256, 192)


def _png_header(width, height):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
        + chunk(b"IDAT", b"")
    )


BAD_FILES = {
    "cut.jpg": (as_file(picture(1, (400, 400)), "JPEG")[:2000], "is damaged"),
    "cut.png": (ONE[:100], "is damaged"),
    "page.png": (b"<html>Not found</html>", "is not JPEG, PNG"),
    "empty.png": (b"", "is missing or empty"),
    "wide.png": (_png_header(13_000, 10_000), "has over 120,000,000 pixels"),
    "bomb.png": (_png_header(100_000, 100_000), "has over 120,000,000 pixels"),
    "film.gif": (as_file(picture(1), "GIF", save_all=True, append_images=[picture(2)]), "has several frames"),
    "thin.png": (as_file(Image.new("RGB", (900, 2))), "over 200 times as long"),
    "depth.tiff": (as_file(Image.new("F", (9, 9)), "TIFF"), "32 bits"),
}


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("name", BAD_FILES)
def test_an_unfit_image_is_named_with_its_row(images, name):
    images.write(BAD_FILES[name][0], name)
    with pytest.raises(InputError, match=rf"data.jsonl:2: the image {name} .*{BAD_FILES[name][1]}"):
        images.prepare([CLEAN, {"image": name, "prompt": "What?", "completion": "It."}])


QUESTION = {"prompt": "What?", "completion": "A cat."}
BAD_ROWS = [
    (QUESTION | {"image": "none.png"}, "the image none.png is missing.*data.image_folder"),
    (QUESTION | {"image": "data:image/png;base64,AAAA"}, "an image is damaged"),
    (QUESTION | {"image": 7}, "image must hold images"),
    (QUESTION | {"images": ["one.png"] * 501}, "over 500 images"),
    (QUESTION | {"before": "one.png", "after": "one.png"}, "several columns hold images: before, after"),
    ({"messages": [user(MARKED), ANSWER], "images": ["one.png"]}, "2 <image> marks, and 1 image"),
    ({"messages": [user("<image>What?"), ANSWER], "images": CLEAN["images"]}, "1 <image> mark, and 2 images"),
    ({"messages": [user("Is <image> a cat?"), ANSWER], "images": []}, "1 <image> mark, and 0 images"),
    ({"messages": [user("<image>\nWhat?"), ANSWER]}, "1 <image> mark, and 0 images"),
    ({"messages": [user("Is <image> a cat?"), ANSWER]}, "an <image> mark, and no image"),
    ({"messages": CLEAN["messages"]}, "2 empty image parts, and 0 images"),
    (CLEAN | {"images": ["one.png"]}, "2 empty image parts, and 1 image"),
    (asking({"type": "image", "path": "one.png"}, "<image>"), "both image parts and <image> marks"),
    ({"messages": [user("Draw."), message("assistant", None)], "image": "one.png"}, "an answer has an image"),
    (QUESTION | {"prompt": "<|image_pad|>What?", "image": "one.png"}, "which the model takes for an image"),
    ({"input_ids": [3, 4, 5], "image": "one.png"}, "token ids cannot go with images"),
    ({"text": "A <image> cat.", "image": "one.png"}, "plain text can only follow its images"),
    (asking({"type": "input_audio", "input_audio": {"data": "AA"}}), "Sound and video cannot"),
    (asking({"type": "video", "video": "a.mp4"}), "Sound and video cannot"),
    (QUESTION | {"prompt": "<img>one.png</img>What?"}, "between <img> tags"),
    (QUESTION | {"scan": "none.png"}, "the image none.png is missing"),
    (QUESTION | {"video": "v_x8Fa"}, "Sound and video cannot"),
    (QUESTION | {"videos": ["a.mp4"]}, "Sound and video cannot"),
    (QUESTION | {"clip": {"bytes": None, "path": "a.wav"}}, "Sound and video cannot"),
]


@pytest.mark.parametrize(("row", "problem"), BAD_ROWS, ids=[problem for _, problem in BAD_ROWS])
def test_a_row_that_does_not_fit_its_images_is_named(images, row, problem):
    with pytest.raises(InputError, match=f"data.jsonl:2: .*{problem}"):
        images.prepare([CLEAN, row])


def test_a_model_for_text_refuses_images_unless_they_are_to_be_left_unused(workspace):
    rows = [QUESTION | {"image": "one.png", "audio": "a.wav"}]
    with pytest.raises(
        InputError, match=r"data.jsonl:1: this row has an image, but .* reads only text.*data.images=none"
    ):
        workspace.prepare([QUESTION | {"image": "one.png"}])
    assert workspace.prepare(rows, images="none").notes == ("Nothing is trained from the columns image, audio.",)


@pytest.mark.parametrize(
    "more",
    [
        *({"image": value} for value in ("python:3.11", "ghcr.io/org/app:v1", "A dog on a hill")),
        {"speech": "inaugural"},
        {"url": "https://example.org/a.jpg", "source": "talk.mp3"},
        {"source": "scan0.png", "title": "How to convert to .png"},
        {"prompt": "Explain docker run <image>"},
    ],
    ids=str,
)
def test_text_that_only_mentions_an_image_or_a_recording_is_trained_as_text(workspace, more):
    info = workspace.prepare([QUESTION | more]).info
    assert (info.rows, info.images) == (1, None)


@pytest.mark.parametrize("name", ["OpenAI", "indices", "Ollama"])
def test_none_also_leaves_out_the_images_within_messages(images, name):
    text_alone = images.prepare([{"messages": [user("And What?"), ANSWER]}]).info.fingerprint
    assert images.prepare([SAME_ROWS[name]], images="none").info.fingerprint == text_alone


def test_a_named_column_is_never_text_and_a_wrong_name_is_refused(images):
    images.write(ONE, "0001")
    row, clean = (
        {"instruction": "What?", "input": "0001", "output": "It."},
        {"image": "one.png", "instruction": "What?"},
    )
    expected = images.prepare([clean | {"output": "It."}]).info.fingerprint
    assert images.prepare([row], images="input").info.fingerprint == expected
    for rows, name in (([CLEAN], "pictures"), ([QUESTION | {"scan_id": "0001"}], "scanid")):
        with pytest.raises(InputError, match=f"data.jsonl:1: this row has no column {name}, but has"):
            images.prepare(rows, images=name)


def test_evaluated_rows_have_the_columns_of_the_training_rows(images):
    rows = [QUESTION | {"image": "one.png", "mask": mask} for mask in ("one.png", "pics/two.png")]
    recipe = images.recipe(images.write(rows), images="image,mask")
    recipe = recipe.changed("eval", path=str(images.write(rows[:1], "test.jsonl")))
    assert prepare(recipe).info.removed == 1
    (prompt,) = build_request(recipe.eval_as_read, load_tokenizer(recipe)).prompts
    assert len(prompt.images) == 2


def test_held_out_rows_never_get_a_training_image_of_the_same_name(images):
    images.write(TWO, "held/two.png")
    settings = {"image_folder": str(images.folder / "pics")}
    settings["eval_path"] = str(images.write([QUESTION | {"prompt": "Other?", "image": "two.png"}], "held/rows.jsonl"))
    assert images.prepare([QUESTION | {"image": "two.png"}], **settings).info.eval_sequences == 1
    images.write(ONE, "held/two.png")
    with pytest.raises(InputError, match=r"may be .*pics/two.png or .*held/two.png"):
        images.prepare([QUESTION | {"prompt": "New?", "image": "two.png"}], **settings)


def test_an_entry_of_a_mixture_can_turn_fetching_off():
    data = {"fetch_urls": True, "mix": [{"path": "a/b", "fetch_urls": False}, {"path": "a/c"}]}
    assert [source.fetch_urls for source in Recipe(name="a", data=data).data.sources] == [False, True]


@pytest.mark.parametrize("kind", ["PNG", "WEBP"])
def test_no_unknown_chunk_and_nothing_after_an_images_end_is_stored(images, kind):
    content, chunk = as_file(picture(1), kind), b"caBXprivate"
    if kind == "PNG":
        content = content[:33] + (7).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) + content[33:]
    assert pixels_of(images, content + b"private") == as_file(picture(1), kind)


def test_a_picture_within_a_workbook_is_refused(images):
    (book := openpyxl.Workbook()).active.append(["image", "prompt", "completion"])
    book.active.append([None, "What?", "It."])
    book.active.add_image(openpyxl.drawing.image.Image(images.folder / "one.png"), "A2")
    book.save(path := images.folder / "rows.xlsx")
    with pytest.raises(InputError, match=r"rows.xlsx:2: pictures in a workbook cannot be read"):
        prepare(images.recipe(path))


def test_a_tag_of_svg_stays_text_where_no_row_has_images(images):
    (text,) = images.texts(images.prepare([QUESTION | {"prompt": "What does <image> do in SVG?"}]))
    assert "What does <image> do" in text


def test_a_template_that_drops_images_is_refused(images):
    template = images.write("{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}", "plain.jinja")
    with pytest.raises(InputError, match=r"does not write <\|image_pad\|>"):
        images.prepare([CLEAN], chat_template=str(template))


def test_an_objective_that_samples_refuses_images(images):
    recipe = images.recipe(images.write([CLEAN]), pack=False).model_copy(update={"objective": "distill"})
    with pytest.raises(InputError, match="`objective: distill` takes only text"):
        prepare(recipe)


def test_a_cut_never_falls_within_an_image(images):
    images.write(as_file(picture(1, (640, 640))), "large.png")
    messages = [user("<image>First?"), ANSWER, user("<image>Second?"), ANSWER]
    prepared = images.prepare([{"messages": messages, "images": ["one.png", "large.png"]}], seq_len=200)
    ((tokens, trained, pixels),) = contents(images, prepared)
    assert (prepared.info.truncated, len(pixels), trained[-1]) == (1, 1, True)
    assert tokens.count(images.tokenizer(prepared).token_to_id("<|image_pad|>")) == 4


@pytest.mark.parametrize(
    "pair",
    [
        {"prompt": "<image>What?", "chosen": "A cat.", "rejected": "A dog."},
        {"prompt": [message("user", None, "What?")], "chosen": [ANSWER], "rejected": [assistant("A dog.")]},
        {"messages": [user("What?"), ANSWER], "rejected_response": "A dog."},
        {"chosen": [user("<image>What?"), ANSWER], "rejected": [user("<image>What?"), assistant("A dog.")]},
        {"messages": [user("<image>What?"), ANSWER], "rejected_messages": [user("<image>What?"), assistant("A dog.")]},
    ],
)
def test_both_sides_of_a_pair_show_its_image(images, pair):
    prepared = prepare(
        images.recipe(images.write([pair | {"images": ["one.png"]}])).model_copy(update={"objective": "dpo"})
    )
    assert [pixels for _, _, pixels in contents(images, prepared)] == [[picture(1).tobytes()]] * 2
    assert [text.count("<|image_pad|>") for text in images.texts(prepared) if "<|vision_end|>What?" in text] == [4, 4]
    assert prepared.info.images.stored == 1


def test_an_image_is_stored_once_however_many_rows_and_names_it_has(images, monkeypatch):
    monkeypatch.setattr(image_packs, "PACK_BYTES", len(ONE) + 1)
    images.write(ONE, "copy.png")
    names = ["one.png", "pics/two.png", "copy.png", data_url(TWO)] * 50
    prepared = images.prepare([QUESTION | {"completion": str(n), "image": name} for n, name in enumerate(names)])
    packs = sorted(prepared.folder.glob("images-*"))
    assert [pack.read_bytes() for pack in packs] == [ONE, TWO]
    assert (prepared.info.images.shown, prepared.info.images.stored_bytes) == (200, len(ONE + TWO))
    assert {pixels[0] for _, _, pixels in contents(images, prepared)} == {decode(x).tobytes() for x in (ONE, TWO)}


def test_a_changed_image_is_prepared_again_and_an_unchanged_one_is_not(images):
    recipe, progress = images.recipe(images.write([CLEAN])), []
    first = prepare(recipe)
    images.write("name: other", "recipe.yaml")
    assert prepare(recipe, progress.append) == first and not any("Tokenizing" in line for line in progress)
    images.write(as_file(picture(9, (40, 90))), "pics/two.png")
    assert prepare(recipe).info.fingerprint != first.info.fingerprint


def test_a_row_is_a_copy_of_an_evaluated_one_only_with_the_same_image(images):
    held_out = images.write([QUESTION | {"image": data_url(ONE)}], "test.jsonl")
    recipe = images.recipe(images.write([QUESTION | {"image": name} for name in CLEAN["images"]]))
    for changed in (recipe.changed("data", eval_path=str(held_out)), recipe.changed("eval", path=str(held_out))):
        prepared = prepare(changed)
        assert prepared.info.removed == 1
        assert [pixels for _, _, pixels in contents(images, prepared)] == [[decode(TWO).tobytes()]]


def test_a_damaged_pack_is_never_read_and_is_repaired(images):
    prepared, store = prepare(recipe := images.recipe(images.write([CLEAN]))), open_store(str(images.folder / "store"))
    reader = images.reader(prepared)
    store.put(shards.prefix(prepared.info.fingerprint) + shards.pack_name(0), TWO + ONE)
    with pytest.raises(OrchError, match=r"images-00000\.bin is damaged"):
        reader.image(image := reader.batch(1, 1, 0)[0].images[0][0])
    assert "images-00000.bin" in repair_data(store, recipe, prepared.info)[0]
    assert reader.image(image) == ONE


@pytest.mark.parametrize("names", [("caf\u00e9.png", "cafe\u0301.png"), ("cafe\u0301.png", "caf\u00e9.png")])
def test_an_accent_in_a_path_may_be_stored_in_either_way(images, names):
    (images.folder / names[0]).write_bytes(ONE)
    clean, other = (images.prepare([QUESTION | {"image": name}]).info.fingerprint for name in ("one.png", names[1]))
    assert other == clean


def test_paths_may_start_from_the_sources_folder_or_from_a_named_one(images):
    clean = images.prepare([CLEAN]).info.fingerprint
    folder = images.write_folder("set", {"train/rows.jsonl": [CLEAN], "one.png": ONE, "pics/two.png": TWO})
    assert ((prepared := prepare(images.recipe(folder))).info.fingerprint, prepared.notes) == (clean, ())
    assert images.prepare([CLEAN], "elsewhere/rows.jsonl", image_folder=str(folder)).info.fingerprint == clean


def test_images_beside_rows_in_a_bucket_are_read_and_downloaded_once(images, s3_url):
    from orchestrator.data.prepared.reader import PackedData

    bucket, downloads = open_store(s3_url), []
    for name, content in {"rows.jsonl": jsonl([CLEAN]).encode(), "one.png": ONE, "pics/two.png": TWO}.items():
        bucket.put(f"set/{name}", content)
    upload(prepared := prepare(images.recipe(f"{s3_url}/set/rows.jsonl")), bucket)
    assert prepared.info.fingerprint == images.prepare([CLEAN]).info.fingerprint
    reader = PackedData(bucket, prepared.info, images.folder / "cache", downloads.append)
    assert [reader.image(image) for image in reader.batch(1, 1, 0)[0].images[0] * 2] == [ONE, TWO] * 2
    assert downloads == [len(ONE), len(TWO)]
    bucket.put("set/one.png", TWO)
    assert prepare(images.recipe(f"{s3_url}/set/rows.jsonl")).info.fingerprint != prepared.info.fingerprint


def test_a_hub_data_set_names_its_own_files_and_none_on_this_computer(images, hub_server):
    files = {"train/metadata.jsonl": jsonl([CLEAN]), "train/one.png": ONE, "train/pics/two.png": TWO}
    hub_server.push("datasets/org/cats", files)
    assert prepare(images.recipe("org/cats")).info.fingerprint == images.prepare([CLEAN]).info.fingerprint
    for number, path in enumerate(
        (f"{images.folder}/one.png", f"file://{images.folder}/one.png", "../cats/train/one.png")
    ):
        hub_server.push(f"datasets/org/other{number}", {"train.jsonl": jsonl([QUESTION | {"image": path}])})
        with pytest.raises(InputError, match=r"is missing|lies outside"):
            prepare(images.recipe(f"org/other{number}"))


def test_a_url_is_fetched_only_if_the_recipe_asks_and_then_once(images):
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(200 if self.path == "/a%20cat?size=1" else 404)
            self.end_headers()
            self.wfile.write(ONE)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        rows = [asking({"type": "image_url", "image_url": {"url": f"{url}/a cat?size=1"}})]
        with pytest.raises(InputError, match=r"none is fetched unless you ask.*data.fetch_urls=true"):
            images.prepare(rows)
        assert not requests
        assert images.prepare(rows, fetch_urls=True, seq_len=None).info.images.stored_bytes == len(ONE)
        assert len(requests) == 1
        with pytest.raises(InputError, match=r"data.jsonl:1: the image .*/gone cannot be fetched: HTTP Error 404"):
            images.prepare([QUESTION | {"image_url": f"{url}/gone"}], fetch_urls=True)
        server.shutdown()


def test_a_sample_estimates_the_images_and_a_remote_part_keeps_them(images):
    recipe = images.recipe(images.write([CLEAN | {"id": number} for number in range(30)]), pack=False)
    inputs, counted = Inputs.of(recipe), prepare(recipe).info.images
    size = estimate_size(inputs.data, inputs.feeds, inputs.tokenizer)
    assert size.has_image_files
    assert size.info.images.replace(stored=2, stored_bytes=counted.stored_bytes) == counted
    (feed,) = inputs.feeds
    chunk = encoder_for(inputs.tokenizer, 512, inputs.objective).rows(
        rows_of(feed.train[0], feed.source, print, few=True), feed.source
    )
    restored = _decode_chunk(_encode_chunk(chunk))
    assert [[image[:3] for image in shown] for shown in restored.images] == [
        [image[:3] for image in chunk.images[0]]
    ] * 30
    assert np.array_equal(restored.flagged_tokens, chunk.flagged_tokens)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda model: (model / "preprocessor_config.json").unlink(), "has no preprocessor_config.json"),
        (lambda model: (model / "preprocessor_config.json").write_text('{"patch_size": "x"}'), "cannot be used"),
        (
            lambda model: (model / "config.json").write_text(
                json.dumps({"model_type": "llava", "vision_config": {"a": 1}})
            ),
            "orch cannot give images to .* llava",
        ),
    ],
)
def test_a_model_whose_images_orch_cannot_make_is_refused_only_once_a_row_has_one(images, change, problem):
    change(model := shutil.copytree(images.model, images.folder / "model"))
    settings = {"name": "test", "model": str(model)}
    assert prepare(Recipe(**settings, data={"path": str(images.write([QUESTION]))})).info.rows == 1
    with pytest.raises(InputError, match=problem):
        prepare(Recipe(**settings, data={"path": str(images.write([CLEAN]))}))
