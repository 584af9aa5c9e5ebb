"""Times how long the report of a synthetic run of a million steps takes to write, and to open in headless Chromium."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import Figure, argument_parser, report

sys.path.insert(0, str(Path(__file__).parents[1]))

from orchestrator.storage.open import open_store
from tests.report.chromium import chromium
from tests.report.synthetic_runs import write_run

REPEATS = 3


def median_s(command: list[str]) -> float:
    times_s = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        times_s.append(time.perf_counter() - start)
    return statistics.median(times_s)


def main() -> None:
    args = argument_parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        store, page = os.path.join(folder, "store"), Path(folder, "run.html")
        write_run(open_store(store), steps=1_000_000)
        write_s = median_s([sys.executable, "-m", "orchestrator", "report", "run", "--store", store, "-o", str(page)])
        screenshot = [*chromium(Path(folder, "profile")), "--window-size=1200,2100", f"--screenshot={folder}/page.png"]
        figures = [
            Figure("write_s", write_s),
            Figure("page_kb", page.stat().st_size / 1e3),
            Figure("start_chromium_and_draw_a_blank_page_s", median_s([*screenshot, "about:blank"])),
            Figure("start_chromium_and_draw_the_report_s", median_s([*screenshot, page.as_uri()]), 2.0),
        ]
    report(figures, args.json)


if __name__ == "__main__":
    main()
