"""Draws parts to train on, and other parts to test on, into the current folder.

Every row asks the same question, so only its image can tell the answer. Colour, size and place say nothing about it.
"""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

QUESTION = "Which bin does this part go to: 1, 2, 3 or 4?"
BINS = {1: ("circle", False), 2: ("triangle", True), 3: ("triangle", False), 4: ("circle", True)}
SIDE = 256


def draw_part(shape, is_filled, draw):
    image = Image.new("RGB", (SIDE, SIDE), tuple(draw.randint(215, 255) for _ in range(3)))
    colour, radius = tuple(draw.randint(0, 170) for _ in range(3)), draw.randint(45, 95)
    centre = [draw.randint(radius, SIDE - radius) for _ in range(2)]
    style = {"outline": colour, "fill": colour if is_filled else None, "width": draw.randint(4, 9)}
    if shape == "triangle":
        ImageDraw.Draw(image).regular_polygon((*centre, radius), 3, draw.randrange(120), **style)
    else:
        ImageDraw.Draw(image).circle(centre, radius, **style)
    return image


def write_rows(name, count, draw):
    Path("images").mkdir(exist_ok=True)
    with open(f"{name}.jsonl", "w") as file:
        for number in range(count):
            path, answer = f"images/{name}-{number}.png", 1 + number % len(BINS)
            draw_part(*BINS[answer], draw).save(path)
            print(json.dumps({"image": path, "question": QUESTION, "answer": str(answer)}), file=file)


if __name__ == "__main__":
    write_rows("train", 96, random.Random(0))
    write_rows("test", 48, random.Random(1))
