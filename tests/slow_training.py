"""Makes a tiny model's steps last as long as a real model's, in a run's first attempts on spot or its own machines."""

_CODE = """
import sys

if "trainers.train" in sys.orig_argv:
    import time

    from trainers.session.link import FileLink

    def _slowly(link, control=FileLink.control):
        attempt = link.assignment().attempt
        offer = attempt.candidate.offer
        time.sleep({pauses_s}.get(int(attempt.id[:6]), 0) * bool(offer.spot or offer.capabilities.shared))
        return control(link)

    FileLink.control = _slowly
"""


def slow_steps(file, pauses_s):
    """Appends the slowing code to `file`, which a training process must import.

    `pauses_s` maps an attempt's number to the pause after each of its steps.
    """
    with file.open("a") as text:
        text.write(_CODE.format(pauses_s=pauses_s))
