#!/usr/bin/env bash
# Unpack a job's bundle and start the job, unless that has been done. Usage: begin.sh STATE NAME <ARCHIVE
# STATE is orch's folder on the machine, and NAME is the job's name.
# orch runs this over SSH as soon as the machine answers. SkyPilot runs it later, in case orch was interrupted.
set -euo pipefail
bundle=$1/jobs/$2
[ ! -d "$bundle" ] || exit 0
mkdir -p "$1/jobs"
unpacked=$(mktemp -d "$1/jobs/.XXXXXX")
trap 'rm -rf "$unpacked"' EXIT
tar --extract --gzip --no-same-owner --touch --directory "$unpacked"
# If two runs of this script race, only one rename succeeds. The job gets its own session, to outlive its caller.
if mv -T "$unpacked" "$bundle" 2>/dev/null; then
    trap '' HUP  # A shutdown sends SIGHUP along with SIGTERM. The job and its watchdog will ignore SIGHUP too.
    (setsid bash "$bundle/code/orchestrator/providers/bootstrap/job.sh" "$bundle" </dev/null &>/dev/null &)
fi
