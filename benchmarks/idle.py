"""Requests to the bucket in an hour of a job that prints nothing, counted at the test cloud's S3.

Needs what tests/cloud needs, root included, and takes about four minutes.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from harness import Figure, arguments, report

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.cloud.cloud import Cloud
from tests.cloud.computers import missing_tools
from tests.cloud.user import until

TARGET = 3500
MARK = "/tmp/running"


def measure(folder: Path, seconds: float) -> Counter[str]:
    with Cloud(folder) as cloud, (folder / "launch.log").open("w") as log:
        laptop = cloud.laptop(providers=["aws"], bucket_on_aws=True)
        (laptop.home / "project").mkdir()
        (laptop.home / "project/notes.txt").write_text("A workdir, as a real job would have.\n")
        recipe = {"command": f"touch {MARK}; sleep 3600", "workdir": "project"}
        (laptop.home / "job.yaml").write_text(json.dumps(recipe | {"compute": {"gpus": ["L40S"], "hours": 1}}))
        launch = [sys.executable, "-m", "orchestrator", "launch", "job.yaml", "--yes"]
        laptop.start(*launch, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        until(lambda: any(each.host and each.host.path(MARK).exists() for each in cloud.listed()), "the job")
        time.sleep(20)
        before = cloud.aws.calls.copy()
        time.sleep(seconds)
        made = Counter[str]()
        for (_, service, method), count in (cloud.aws.calls - before).items():
            made[method] += count * (service == "s3")
        return made


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--seconds", type=float, default=120, help="how long to count for")
    given = parser.parse_args()
    if problem := missing_tools():
        sys.exit(problem)
    with tempfile.TemporaryDirectory(prefix="idle-") as folder:
        made = measure(Path(folder), given.seconds)
    hourly = 3600 / given.seconds
    figures = [
        Figure("requests_per_hour", made.total() * hourly, TARGET),
        Figure("puts_per_hour", made["PUT"] * hourly),
    ]
    report(figures, given.json)


if __name__ == "__main__":
    main()
