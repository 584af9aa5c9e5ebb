"""Counts the requests per hour that a job which prints nothing makes to the test cloud's S3.

It needs what tests/cloud needs, root included, and takes about four minutes.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from harness import Figure, argument_parser, report

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.cloud.cloud import Cloud
from tests.cloud.computers import missing_tools
from tests.cloud.user import until

TARGET_REQUESTS_PER_HOUR = 3500
RUNNING_FILE = "/tmp/running"


def measure(folder: Path, seconds: float) -> Counter[str]:
    with Cloud(folder) as cloud, (folder / "launch.log").open("w") as log:
        laptop = cloud.laptop(providers=["aws"], bucket_on_aws=True)
        (laptop.home / "project").mkdir()
        (laptop.home / "project/notes.txt").write_text("A workdir, as a real job would have.\n")
        recipe = {"command": f"touch {RUNNING_FILE}; sleep 3600", "workdir": "project"}
        (laptop.home / "job.yaml").write_text(json.dumps(recipe | {"compute": {"gpus": ["L40S"], "hours": 1}}))
        launch = [sys.executable, "-m", "orchestrator", "launch", "job.yaml", "--yes"]
        laptop.start(*launch, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        until(
            lambda: any(machine.host and machine.host.path(RUNNING_FILE).exists() for machine in cloud.listed()),
            "the job",
        )
        time.sleep(20)
        before = cloud.aws.calls.copy()
        time.sleep(seconds)
        requests = Counter[str]()
        for (_, service, method), count in (cloud.aws.calls - before).items():
            requests[method] += count * (service == "s3")
        return requests


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=120, help="how long to count for")
    args = parser.parse_args()
    if problem := missing_tools():
        sys.exit(problem)
    with tempfile.TemporaryDirectory(prefix="idle-") as folder:
        requests = measure(Path(folder), args.seconds)
    hourly = 3600 / args.seconds
    figures = [
        Figure("requests_per_hour", requests.total() * hourly, TARGET_REQUESTS_PER_HOUR),
        Figure("puts_per_hour", requests["PUT"] * hourly),
    ]
    report(figures, args.json)


if __name__ == "__main__":
    main()
