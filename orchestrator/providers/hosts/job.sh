#!/usr/bin/env bash
# Set a job up on the user's own host, and run it. Usage: job.sh ROOT BUNDLE, where ROOT is orch's one folder there.
# This script inherits the sockets that claim the job's GPUs, and holds them for as long as it runs.
set -euo pipefail
root=$1
bundle=$2
source "$bundle/code/orchestrator/providers/hosts/guest.sh"
source "$bundle/settings.sh"
trap 'rm -rf "$bundle/scratch" "$TMPDIR" "$bundle/code"' EXIT
trap : TERM INT  # A worker that gets SIGTERM saves first, so its folder must not be removed yet.
trap '' HUP  # A shutdown sends SIGHUP along with SIGTERM. Every process started from here ignores SIGHUP too.
export ORCH_BEGAN_AT=$(date +%s.%N)
ulimit -S -n "$(ulimit -H -n)" || true

leave_owners_home
export ORCH_SCRATCH=$bundle/scratch
mkdir -p "$TMPDIR" "$ORCH_SCRATCH"
gpu_model=$(nvidia-smi --query-gpu=compute_cap,driver_version --format=csv,noheader -i "${CUDA_VISIBLE_DEVICES%%,*}")
install_packages "$gpu_model"
activate
cd "$ORCH_SCRATCH"
touch "$bundle/started"
"$python" "${arguments[@]}"
