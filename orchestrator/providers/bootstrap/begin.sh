#!/usr/bin/env bash
# Unpack a job's bundle and start the job, unless that has been done. Usage: begin.sh STATE NAME <ARCHIVE
# orch runs this over SSH as soon as the machine answers. SkyPilot runs it later, in case orch was interrupted.
set -euo pipefail
bundle=$1/jobs/$2
[ ! -d "$bundle" ] || exit 0
mkdir -p "$1/jobs"
unpacked=$(mktemp -d "$1/jobs/.XXXXXX")
trap 'rm -rf "$unpacked"' EXIT
tar --extract --gzip --no-same-owner --touch --directory "$unpacked"
# Only one rename can succeed. The job gets a session of its own, to outlive whoever started it.
if mv -T "$unpacked" "$bundle" 2>/dev/null; then
    trap '' HUP  # A shutdown sends it with SIGTERM. The job and its watchdog inherit the ignoring.
    (setsid bash "$bundle/code/orchestrator/providers/bootstrap/job.sh" "$bundle" </dev/null &>/dev/null &)
fi
