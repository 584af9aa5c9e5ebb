"""`python -m trainers.serve.transformers_server MODEL SOCKET SETTINGS`: runs `transformers serve` on a Unix socket.

That command itself offers only a TCP port, which every user of the computer could reach without a key. SETTINGS has
the default variables of the chat template, in JSON.
"""

import sys

from transformers.cli.serve import Serve


class _OnSocket(Serve):  # type: ignore[misc]
    def start_server(self) -> None:
        self.server.config.uds = sys.argv[2]
        self.server.run()


if __name__ == "__main__":
    # With `non_blocking`, the constructor calls `start_server`.
    _OnSocket(sys.argv[1], chat_template_kwargs=sys.argv[3], non_blocking=True)
