"""Tests what the gateway makes of the images, sound and video in a request."""

import base64
import io

import pytest
from PIL import Image

from orchestrator.messages.errors import InputError
from orchestrator.models.images import read_image_processor
from tests.vision import as_file, write_vision_model
from trainers.serve.images import RequestImages


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    model = write_vision_model("qwen3_vl", tmp_path_factory.mktemp("model"))
    return RequestImages(read_image_processor(str(model), None, None))


def data_url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def chat(*parts):
    return {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}]}


def image_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def test_the_server_gets_an_image_upright_and_with_white_behind_it(images):
    (exif := Image.Exif())[0x112] = 6
    url = data_url(as_file(Image.new("RGBA", (128, 64)), exif=exif))
    completion, response = chat(image_part(url)), {"input": [{"content": [{"type": "input_image", "image_url": url}]}]}
    assert images.rewrite(completion) and images.rewrite(response) and not images.rewrite(chat())
    given = completion["messages"][0]["content"][0]["image_url"]["url"]
    assert given == response["input"][0]["content"][0]["image_url"]
    assert Image.open(io.BytesIO(base64.b64decode(given.partition(",")[2]))).tobytes() == b"\xff" * (3 * 64 * 128)
    assert Image.open(io.BytesIO(base64.b64decode(given.partition(",")[2]))).size == (64, 128)


def test_least_privilege_a_request_cannot_name_a_file_or_a_url(images, tmp_path):
    (path := tmp_path / "private.png").write_bytes(as_file(Image.new("RGB", (64, 64))))
    parts = [image_part(url) for url in (str(path), path.as_uri(), "http://127.0.0.1:9/a.png")]
    for part in (*parts, {"type": "image", "path": str(path)}):
        with pytest.raises(InputError, match="is no data URL"):
            images.rewrite(chat(part))
    with pytest.raises(InputError, match="is no data URL"):
        RequestImages(images.processor, fetches_urls=True).rewrite(chat(parts[1]))


@pytest.mark.parametrize(
    ("part", "problem"),
    [
        ({"type": "input_audio", "input_audio": {"data": "AAAA"}}, "no sound or video"),
        ({"type": "video_url", "video_url": {"url": "a.mp4"}}, "no sound or video"),
        ({"images": ["AAAA"]}, "has the key `images`"),
        (image_part(data_url(b"no image")), "Image 1: an image is damaged"),
    ],
)
def test_a_part_that_the_model_cannot_read_is_refused(images, part, problem):
    with pytest.raises(InputError, match=problem):
        images.rewrite(chat(part))


def test_a_model_for_text_refuses_an_image_and_does_not_answer_without_it():
    with pytest.raises(InputError, match="has an image, but it reads only text"):
        RequestImages("it reads only text").rewrite(chat(image_part(data_url(b""))))
