#!/usr/bin/env bash
# On a machine with few cores, keep SkyPilot from starting Ray until the job trains. Usage: delay_ray.sh STATE [SECONDS]
# SkyPilot runs this as its last set-up command. Starting Ray, skylet and the job queue takes more CPU time than
# starting a trainer. They are delayed, and not given a lower priority, which a job that they start would inherit.
# SkyPilot's autodown is delayed with them. So the wait lasts at most SECONDS, and needs a watchdog that has passed its
# self-check. watchdog.py describes the files in STATE.
set -uo pipefail
state=$1 limit_s=${2:-120}
few_cores=4 self_check_s=10

is_guarded() { if [ -s "$state/proof" ]; then [ "$(<"$state/proof")" = ok ]; else ((SECONDS < self_check_s)); fi; }
is_running() { [ -s "$state/pid" ] && [ -e "/proc/$(<"$state/pid")/cwd" ]; }
# The reports are those of trainers/session/link.py. A command that sends none is waited for until the limit.
is_training() { grep -qsE '^\{"(begun|step)":' "$state"/scratch/*/link/reports.jsonl; }

unset OMP_NUM_THREADS  # SkyPilot sets this to 1, and nproc would print that.
(($(nproc) <= few_cores)) || exit 0
while ((SECONDS < limit_s)) && is_guarded && is_running && ! is_training; do sleep 0.5; done
