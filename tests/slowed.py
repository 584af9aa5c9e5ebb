"""Make a tiny model's steps last as long as a real one's, on a run's first attempts on spot or an own host."""

_CODE = """
import sys

if "trainers.train" in sys.orig_argv:
    import time

    from trainers.session.link import FileLink

    def _slowly(link, control=FileLink.control):
        attempt = link.assignment().attempt
        offer = attempt.candidate.offer
        time.sleep({pauses_s}.get(int(attempt.id[:6]), 0) * bool(offer.spot or offer.allocation))
        return control(link)

    FileLink.control = _slowly
"""


def slow_steps(file, pauses_s):
    """`file` is one that a training process imports. `pauses_s` has the pause after each step, by attempt."""
    with file.open("a") as text:
        text.write(_CODE.format(pauses_s=pauses_s))
