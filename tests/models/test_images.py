"""Tests that each layout gives the tokens of its processor in transformers, and that stored images give its pixels."""

from functools import cache

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from orchestrator.data.images.loading import load_image
from orchestrator.data.rows.images import ImageRef
from orchestrator.data.tokenizing.tokenizer import load_tokenizer
from orchestrator.models.images import LAYOUTS, Size, UnfitImage, layout_of, processor_files
from orchestrator.recipe.schema import Recipe
from tests.vision import FAMILIES, as_file, own_processor, write_vision_model
from trainers.export.settings import write_json
from trainers.train.images.pixels import Pixels

pytestmark = pytest.mark.slow
KINDS = ("qwen2_5_vl", "qwen3_vl", "gemma3", "gemma4", "gemma4_unified", "mistral3", "idefics3", "smolvlm")


@pytest.fixture(scope="module")
def sides_of(tmp_path_factory):
    """Returns a function that gives orch's tokenizer, and transformers' processor for the files that an export gets."""

    @cache
    def sides(kind, max_pixels):
        folder = write_vision_model(kind, tmp_path_factory.mktemp("model"))
        ours = load_tokenizer(Recipe(name="x", model=str(folder), data={"path": "x", "max_image_pixels": max_pixels}))
        for name, content in processor_files({}, ours.image_processor).items():
            write_json(folder / name, content)
        return ours, own_processor(folder)

    return sides


def test_every_layout_has_a_tiny_model():
    assert FAMILIES.keys() == LAYOUTS.keys()


@pytest.mark.parametrize("max_pixels", [None, 5000])
@pytest.mark.parametrize("kind", KINDS)
@settings(derandomize=True, max_examples=25, deadline=None)
@given(width=st.integers(1, 400), height=st.integers(1, 400))
@example(width=3, height=3)
@example(width=300, height=1)
@example(width=97, height=96)
def test_an_image_gets_the_tokens_and_pixels_of_the_models_own_processor(sides_of, kind, max_pixels, width, height):
    (ours, theirs), image = sides_of(kind, max_pixels), Image.effect_noise((width, height), 60).convert("RGB")
    layout = layout_of(ours.image_processor)
    text = layout.placeholder(ours.special_tokens)
    try:
        cost = layout.cost(Size(width, height))
    except UnfitImage:
        with pytest.raises((ValueError, ZeroDivisionError)):
            theirs(text=[text], images=[[image]])
        return
    expected = theirs(text=[text], images=[[image]], add_special_tokens=False, return_tensors="pt")
    stored = load_image(ImageRef(as_file(image, "BMP")), "row", layout)
    ids = ours.backend.encode(layout.text(stored.size, ours.special_tokens)).ids
    assert ids == expected["input_ids"][0].tolist()
    assert ids.count(ours.image_processor.image_token) == cost.features
    for name, tensor in Pixels(ours.image_processor).of([stored.content]).items():
        assert torch.equal(tensor, expected[name].to(tensor.dtype)), name
