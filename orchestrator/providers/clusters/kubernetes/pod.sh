#!/usr/bin/env bash
# The first process of a job's pod. Usage: pod.sh ROOT BUNDLE SECRETS
# ROOT is orch's one folder, BUNDLE holds the job's unpacked files, and SECRETS is where its Secret is mounted.
set -euo pipefail
root=$1
bundle=$2
secrets=$3
# This sets $machine, $arguments, $needs_compiler and $nodes.
source "$bundle/settings.sh"
source "$bundle/code/orchestrator/providers/hosts/guest.sh"
source "$bundle/code/orchestrator/providers/clusters/node.sh"
node=${JOB_COMPLETION_INDEX:-0} address=$POD_IP
ORCH_BEGAN_AT=$(date +%s.%N)
export ORCH_BEGAN_AT ORCH_GUEST=$machine ORCH_STORE_RENEWED_FILE=$secrets/renewed-keys
export USER=${USER:-orch}  # The pod's user may have no name, and torch asks for one.
# GKE mounts NVIDIA's driver here, and only NVIDIA's own images look for it.
export PATH=$PATH:/usr/local/nvidia/bin:$root/tools/bin
export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64
trap 'exit 75' TERM
trap '' HUP

(umask 077 && mkdir -p "$root")
leave_owners_home
gpu_model=$(nvidia-smi --query-gpu=compute_cap,driver_version --format=csv,noheader -i 0 2>/dev/null || true)
# The shell acts on a signal only while it waits for a process in the background.
(install_packages "$gpu_model" && echo "$python" >"$bundle/python") &
wait $! || exit 78
python=$(cat "$bundle/python")
source "$secrets/secrets.sh"
# The temporary files stay in the pod, and end with it.
temporary=$bundle/t run_node
