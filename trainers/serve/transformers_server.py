"""`python -m trainers.serve.transformers_server MODEL SOCKET`: run `transformers serve` on a Unix socket.

Its own command offers only a TCP port, which every user of the computer could reach without a key.
"""

import sys

from transformers.cli.serve import Serve


class _OnSocket(Serve):  # type: ignore[misc]
    def start_server(self) -> None:
        self.server.config.uds = sys.argv[2]
        self.server.run()


if __name__ == "__main__":
    _OnSocket(sys.argv[1], non_blocking=True)  # With this option it calls `start_server`.
