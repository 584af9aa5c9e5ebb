#!/usr/bin/env bash
# Delete this RunPod pod, with the pod's own key, once it has had neither a watchdog nor a job for 15 minutes.
# Usage: pod_backstop.sh [PROC_FOLDER]
# It stands in for SkyPilot's autodown, which needs the account's key. It is the container's main process and
# never exits, since RunPod would only start the container again and go on billing.
idle_minutes=0
while :; do
    sleep 60
    # in_use.sh runs for as long as a job does.
    if grep -qsE 'machine[.]watchdog|bootstrap/in_use' "${1:-/proc}"/[0-9]*/cmdline; then
        idle_minutes=0
    elif ((++idle_minutes >= 15)); then
        curl --silent --show-error --max-time 30 --request DELETE --header "Authorization: Bearer $RUNPOD_API_KEY" \
            "${RUNPOD_API_BASE_URL:-https://api.runpod.io}/v2/pods/$RUNPOD_POD_ID"
    fi
done
