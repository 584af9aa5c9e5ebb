#!/usr/bin/env bash
# Set a node up, and then exec its job. Usage: job.sh FOLDER, where FOLDER is the bundle that orch sent.
# The launching computer waits for FOLDER/status. Meanwhile it reads FOLDER/gpus, and the result of the watchdog's
# self-check in $state/proof. watchdog.py describes the files in $state.
# On a new machine SkyPilot's set-up is still running, and each step here waits only for the part that it needs.
set -euo pipefail
bundle=$(cd "$1" && pwd)
here=$(cd "$(dirname "$0")" && pwd)
# This sets $state, $machine, $cluster, $expires_at, $needs_compiler and $arguments.
source "$bundle/settings.sh"
exec >>"$bundle/log" 2>&1
trap 'rm -rf "$bundle/secrets.sh" "$bundle/keys"; echo failed >"$bundle/status"' EXIT
ORCH_BEGAN_AT=$(date +%s.%N)
unset OMP_NUM_THREADS PYTHONWARNINGS  # SkyPilot sets these for its own commands, to get one thread and no warnings.
ulimit -S -n "$(ulimit -H -n)" || true
python_path=${SKY_RUNTIME_DIR:-$HOME}/.sky/python_path
cluster_file=$HOME/.sky/sky_ray.yml

# Write $2 to the file $state/$1 atomically.
replace() { echo "$2" >"$state/$1.new" && mv "$state/$1.new" "$state/$1"; }

# Wait until the check $1 passes, SkyPilot's own job has written `launched`, or the watchdog has run its self-check. The
# checks compare SkyPilot's files with this cluster's, since an image may hold those files from an earlier machine.
await() { until [ -e "$state/launched" ] || [ -s "$state/proof" ] || "$1"; do sleep 0.1; done; }
has_keys_and_uv() {
    # The cluster file keeps its mtime from the user's computer, so only its ctime is by this machine's clock.
    grep -qsF "$cluster" "$cluster_file" && [ -s "$python_path" ] &&
        [ -n "$(find "$python_path" -newermc "$cluster_file")" ]
}
has_skypilot() { grep -qsFf "$HOME/.sky/wheels/current_sky_wheel_hash" "$cluster_file"; }

# Activate the environment of the Python $1, with the job's secrets and orch's code, and go to the scratch folder.
use() {
    source "$bundle/secrets.sh"
    export PATH="${1%/*}:$PATH" PYTHONPATH="$bundle/code${PYTHONPATH:+:$PYTHONPATH}"
    unset VIRTUAL_ENV
    if [ -f "${1%/bin/*}/pyvenv.cfg" ]; then export VIRTUAL_ENV="${1%/bin/*}"; fi
    cd "$ORCH_SCRATCH"
}

# Start compiling what has been installed so far, if the job uses torch and the Python $1 is in orch's own environment.
precompile() {
    if [ "$1" = "$state/env/bin/python" ] && grep -q '^torch==' "$bundle/requirements.txt"; then
        (bash "$here/precompile.sh" "$state/env" &>/dev/null &)
    fi
}

rm -f "$state/started"
replace pid $$
replace deadline "$expires_at"
replace watch.json "$(cat "$bundle/watch.json")"
touch "$state/deadline.alive"
await has_keys_and_uv
if [ -d "$bundle/keys" ]; then cp -R "$bundle/keys/." "$HOME" && rm -r "$bundle/keys"; fi
rm -rf "$HOME/.sky/.runtime_files"  # SkyPilot leaves a second copy of the provider's key there.

# The watchdog starts first, so that the machine is deleted even if a later step fails or hangs.
sky_python=$(cat "$python_path")
[ -d "$state/machine" ] || cp -R "$here" "$state/machine"
(cd "$state" && await has_skypilot && exec setsid "$sky_python" -E -s -m machine.watchdog "$state") \
    </dev/null &>>"$state/watchdog.log" &
bash "$here/in_use.sh" $$ "$sky_python" &>>"$state/watchdog.log" &

if gpus=$(timeout 60 nvidia-smi --query-gpu=name --format=csv,noheader); then echo "$gpus" >"$bundle/gpus"; fi

export ORCH_SCRATCH="$state/scratch/${bundle##*/}"
rm -rf "$state/scratch"
mkdir -p "$ORCH_SCRATCH"
# A few small packages are enough to download the job's inputs. Whatever this fails to get, the worker fetches.
if [ -f "$bundle/fetcher.txt" ] && python=$(bash "$here/install.sh" "$bundle/fetcher.txt" "$state/env"); then
    (use "$python" && exec "$python" -m trainers.worker.prefetch "${arguments[@]:2}") &>"$bundle/fetcher.log" &
    precompile "$python"
fi

python=$(needs_compiler=$needs_compiler kernels=$bundle/kernels.txt \
    bash "$here/install.sh" "$bundle/requirements.txt" "$state/env" "$bundle/ranges.txt")
precompile "$python"

await has_skypilot
# The job starts only if the watchdog's self-check shows that the machine can delete itself.
for _ in $(seq 3000); do [ -s "$state/proof" ] && break; sleep 0.1; done
[ -s "$state/proof" ] || replace proof "The watchdog did not start. $(tail -n 1 "$state/watchdog.log")"
[ "$(cat "$state/proof")" = ok ]

use "$python"
rm "$bundle/secrets.sh"
export ORCH_MACHINE="$machine" ORCH_WATCHDOG_FILE="$state/deadline" ORCH_BEGAN_AT
if [ -f "$bundle/skypilot.yaml" ]; then export SKYPILOT_GLOBAL_CONFIG="$bundle/skypilot.yaml"; fi
touch "$state/deadline.alive" "$state/started"
echo started >"$bundle/status"
exec "$python" "${arguments[@]}"
