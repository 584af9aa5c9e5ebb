"""`python -m trainers.serve.transformers_server MODEL SOCKET SETTINGS`: runs `transformers serve` on a Unix socket.

That command itself offers only a TCP port, which every user of the computer could reach without a key. SETTINGS has
the default variables of the chat template, in JSON.
"""

import os
import sys

from transformers.cli.serve import Serve
from transformers.cli.serving.model_manager import ModelManager

from orchestrator.data.tokenizing.tokenizer import find_image_processor
from trainers.serve.pillow_processor import PillowProcessor


class _OnSocket(Serve):  # type: ignore[misc]
    def start_server(self) -> None:
        self.server.config.uds = sys.argv[2]
        self.server.run()


if __name__ == "__main__":
    if not isinstance(images := find_image_processor(folder := os.path.abspath(sys.argv[1]), None, None), str):
        ModelManager._load_processor = lambda *_, **__: PillowProcessor(folder, images)
    # With `non_blocking`, the constructor calls `start_server`.
    _OnSocket(sys.argv[1], chat_template_kwargs=sys.argv[3], non_blocking=True)
