"""Downloads, decodes and processes a rank's next images in the background, and holds only a few at a time."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from itertools import islice

from orchestrator.data.prepared.shards import StoredImage
from orchestrator.models.footprint import IMAGES_AHEAD, PATCHES_AHEAD
from orchestrator.system.threads import in_background
from trainers.train.images.pixels import Pixels, TowerInputs


class ImageLoader:
    def __init__(self, pixels: Pixels, read: Callable[[StoredImage], bytes]) -> None:
        self._pixels, self._read, self._lock = pixels, read, threading.Lock()
        self._expected: dict[StoredImage, None] = {}
        self._started: dict[StoredImage, Future[TowerInputs]] = {}

    def expect(self, images: Iterable[StoredImage]) -> None:
        """Takes the images that will be asked for next, in their order."""
        self._expected = dict.fromkeys(images)
        self.start(self._expected)

    def start(self, images: Iterable[StoredImage]) -> None:
        """Starts work on the first few of these images, each of which must be asked for later."""
        patches = 0
        with self._lock:
            for image in islice(images, IMAGES_AHEAD):
                if image not in self._started:
                    self._started[image] = in_background(self._load, image)
                if (patches := patches + self._pixels.layout.cost(image.size).patches) > PATCHES_AHEAD:
                    break

    def get(self, image: StoredImage) -> TowerInputs:
        self._expected.pop(image, None)
        with self._lock:
            started = self._started.pop(image, None)
        self.start(self._expected)
        return started.result() if started else self._load(image)

    def _load(self, image: StoredImage) -> TowerInputs:
        return self._pixels.of([self._read(image)])
