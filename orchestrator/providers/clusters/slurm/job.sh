#!/usr/bin/env bash
# All that a job does at a Slurm cluster. Usage: job.sh stage|batch|node ROOT BUNDLE
# ROOT is orch's one folder on the shared disk, and BUNDLE is this job's folder inside it.
set -euo pipefail
root=$2
bundle=$3
# This sets $machine, $arguments, $needs_compiler, $gpu, $grace_s and $sbatch_options.
source "$bundle/settings.sh"
source "$bundle/code/orchestrator/providers/hosts/guest.sh"
source "$bundle/code/orchestrator/providers/clusters/node.sh"
script=$bundle/code/orchestrator/providers/clusters/slurm/job.sh
temporary=$root/t/${machine: -6}
export ORCH_GUEST=$machine
trap '' HUP

# An empty folder that stays tells a supervisor that the job was cancelled.
empty_folder() { rm -rf "$temporary" "$root/logs/$machine" "${bundle:?}"/* || true; }

# Remove all but the log, from which a supervisor learns the reason.
fail() {
    touch "$bundle/failed"
    rm -rf "$temporary" "$bundle"/{secrets.sh,renewed-keys,code,scratch,packages,staging} || true
}

# Slurm stores a job's script and environment, and its administrators can read both. So neither has a secret.
submit() {
    local name kept=()
    for name in $(compgen -e); do
        case $name in
        PATH | HOME | USER | LOGNAME | LANG | LC_* | TZ | LD_LIBRARY_PATH | CUDA_HOME | CUDA_PATH | SLURM_CONF | \
            SLURM_CONF_SERVER | SBATCH_ACCOUNT | SBATCH_QOS | NCCL_* | *_CA_BUNDLE | SSL_CERT_*)
            kept+=("$name=${!name}") ;;
        esac
    done
    env -i "${kept[@]}" sbatch "${sbatch_options[@]}" --chdir="$bundle" "$script" batch "$root" "$bundle"
}

# On the login node: install and download what the job needs, since compute nodes may have no internet. Then submit it.
stage() {
    trap fail EXIT
    # The file `staging` shows any login node that this is alive. A release removes secrets.sh, which ends all of it.
    (
        while [ -e "$bundle/secrets.sh" ]; do
            [ -e "$bundle/staging" ] && kill -0 $$ 2>/dev/null || exit 0
            touch -c "$bundle/staging"
            sleep 1
        done
        rm -f "$bundle/staging"
        kill -KILL -- -$$
    ) &
    (
        # The nodes reach the outside as the login node does. A proxy's address may have a password in it.
        for name in {http,https,no}_proxy {HTTP,HTTPS,NO}_PROXY HF_ENDPOINT; do
            if [ -n "${!name:-}" ]; then printf 'export %s=${%s:-%q}\n' $name $name "${!name}"; fi
        done >>"$bundle/secrets.sh"
        export PATH=$PATH:$HOME/.local/bin:$HOME/.cargo/bin:$root/tools/bin TMPDIR=$temporary/login
        leave_owners_home
        mkdir -p "$TMPDIR"
        export gpu
        install_packages "$gpu"
        echo "$python" >"$bundle/python"
        activate
        source "$bundle/secrets.sh"
        ORCH_SCRATCH=$TMPDIR ORCH_STAGED_PACKAGES=$bundle/packages "$python" -m trainers.worker.stage "${arguments[@]:2}"
    )
    submit
    trap - EXIT
    rm -f "$bundle/staging"
}

field() { scontrol show job "$SLURM_JOB_ID" | grep -oE "(^| )$1=[^ ]*" | head -n 1 | cut -d = -f 2 || true; }

# On the allocation's first node: run the workers, and then end the job or put it back in the queue.
batch() {
    trap : TERM
    local status=0 faults ends_at
    ends_at=$(SLURM_TIME_FORMAT=%s field EndTime)
    [[ $ends_at =~ ^[0-9]+$ ]] || ends_at=
    # Slurm gives its notice of a preemption only to the processes of a step.
    ORCH_BEGAN_AT=$(date +%s.%N) ORCH_ALLOCATION_ENDS_AT=$ends_at ORCH_SIGTERM_GRACE_S=$grace_s \
        srun --export=ALL --ntasks-per-node=1 --kill-on-bad-exit=0 --wait=0 --mpi=none \
        ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} bash "$script" node "$root" "$bundle" || status=$?
    # A release has removed the secrets, and needs nothing more.
    [ -e "$bundle/secrets.sh" ] || exit 0
    local restarts state preempted_at
    restarts=$(field Restarts) state=$(field JobState) preempted_at=$(field PreemptTime)
    ((${restarts:-0} <= ${SLURM_RESTART_COUNT:-0})) || exit 0  # Slurm itself has put the job back.
    if ((status == 0)); then
        empty_folder
        rmdir "$bundle" || true
        exit 0
    fi
    # A job that is ending, but was neither preempted nor out of time, has been cancelled.
    if [[ ${state:-RUNNING} != RUNNING && ${preempted_at:-None} = None ]] && (($(date +%s) < ${ends_at:-2 ** 40})); then
        empty_folder
        exit 0
    fi
    # A failure gets three tries in a row, unless a worker's status of 78 says that it would only be repeated.
    faults=$((status == 75 ? 0 : $(cat "$bundle/faults" 2>/dev/null || echo 0) + (status == 78 ? 3 : 1)))
    echo $faults >"$bundle/faults"
    if ((faults >= 3)) || ! { scontrol requeue "$SLURM_JOB_ID" || submit; }; then
        fail
        exit 1
    fi
}

# On every node of the allocation.
node() {
    trap 'exit 75' TERM
    node=$SLURM_NODEID nodes=$SLURM_JOB_NUM_NODES python=$(cat "$bundle/python")
    address=$(scontrol show node "$SLURMD_NODENAME" | grep -oE 'NodeAddr=[^ ]+' | cut -d = -f 2 || hostname)
    # Lightning, Accelerate and others would take their ranks from these, and not from torchrun.
    for name in $(compgen -e); do [[ $name != SLURM* && $name != PMI* ]] || unset "$name"; done
    leave_owners_home
    source "$bundle/secrets.sh"
    export ORCH_STORE_RENEWED_FILE=$bundle/renewed-keys ORCH_STAGED_PACKAGES=$bundle/packages
    run_node
}

"$1"
