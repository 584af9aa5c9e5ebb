#!/usr/bin/env bash
# Postpone SkyPilot's autodown, which deletes an idle machine, for as long as a process lives.
# Usage: in_use.sh PID SKYPILOTS_PYTHON [SECONDS]
# SkyPilot knows only of the jobs in its own queue, and would take a machine that trains for an idle one.
while sleep "${3:-120}" && [ -e "/proc/$1/cwd" ]; do
    "$2" -I -c "from sky.skylet import autostop_lib; autostop_lib.set_last_active_time_to_now()"
done
