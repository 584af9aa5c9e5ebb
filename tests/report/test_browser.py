"""The report in headless Chromium, at a phone's width and a monitor's, in light and dark mode."""

import html
import json
import re
import subprocess
from pathlib import Path

import pytest

from orchestrator.report.page import write_report
from orchestrator.storage.open import open_store
from tests.report.chromium import chromium
from tests.report.synthetic_runs import write_run, write_sweep

pytestmark = pytest.mark.slow

MARKUP = "</pre><script>document.title=1</script><img src=x> <b>$x_1$</b> {{ 7 * 7 }} &amp; '\""


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    """A page that holds a run's report and a sweep's report in frames, each at two widths."""
    folder = tmp_path_factory.mktemp("pages")
    store = open_store(str(folder / "store"))
    name = "a-very-long-name" * 5
    write_run(store, name, verdict="failed", message=MARKUP, log=f"\x1b[31m{MARKUP}\n{'x' * 900}\n", model=MARKUP)
    write_sweep(store)
    tags = []
    for reported in (name, "search"):
        write_report(store, reported, folder / "page.html")
        source = html.escape((folder / "page.html").read_text(encoding="utf-8"))
        tags += [f'<iframe width="{width}" height="800" srcdoc="{source}"></iframe>' for width in (360, 1280)]
    script = Path(__file__).with_name("probe.js").read_text()
    (folder / "frames.html").write_text(f"<meta charset=utf-8><script>{script}</script>{''.join(tags)}", "utf-8")
    return folder / "frames.html"


def brightness(colour):
    return sum(map(int, re.findall(r"\d+", colour)[:3])) / 765


@pytest.mark.parametrize("dark", [False, True], ids=["light", "dark"])
def test_a_report_renders_legibly_with_markup_escaped_and_no_requests(frames, tmp_path, dark):
    command = [*chromium(tmp_path), f"--blink-settings=preferredColorScheme={int(not dark)}"]
    dom = subprocess.run([*command, "--dump-dom", frames.as_uri()], capture_output=True, text=True, timeout=300).stdout
    pages = json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))

    assert len(pages) == 4
    for page in pages:
        faults = ("overflow", "requests", "injected", "invisible", "clipped", "overlaps")
        assert {key: page[key] for key in faults} == dict.fromkeys(faults, 0)
        assert (brightness(page["background"]) < 0.2, brightness(page["colour"]) > 0.8) == (dark, dark)
    assert pages[0]["text"].count(MARKUP) >= 4, "in the header, the alert, the events and the log"
    assert "[31m" not in pages[0]["text"]
    assert pages[0]["readout"].startswith("step 1,000: loss")
    assert pages[2]["readout"] == "step 100: trial-2 1.0640"
