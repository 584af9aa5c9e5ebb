#!/usr/bin/env bash
# Set a node up and become its job. Usage: job.sh FOLDER, where FOLDER is the bundle that orch sent.
# The launching side waits for FOLDER/status, and meanwhile reads FOLDER/gpus and the watchdog's proof.
# On a new machine SkyPilot is still at work, and each step waits for no more of that than it needs.
set -euo pipefail
bundle=$(cd "$1" && pwd)
here=$(cd "$(dirname "$0")" && pwd)
source "$bundle/settings.sh"
exec >>"$bundle/log" 2>&1
trap 'rm -rf "$bundle/secrets.sh" "$bundle/keys"; echo failed >"$bundle/status"' EXIT
ORCH_BEGAN_AT=$(date +%s.%N)
unset OMP_NUM_THREADS PYTHONWARNINGS  # SkyPilot sets them for its own commands: one thread, and no warnings.
ulimit -S -n "$(ulimit -H -n)" || true
python_path=${SKY_RUNTIME_DIR:-$HOME}/.sky/python_path
cluster_file=$HOME/.sky/sky_ray.yml

replace() { echo "$2" >"$state/$1.new" && mv "$state/$1.new" "$state/$1"; }

# An image may hold these files from an earlier machine. SkyPilot's own job says when all of its work is over.
await() { until [ -e "$state/launched" ] || [ -s "$state/proof" ] || "$1"; do sleep 0.1; done; }
has_keys_and_uv() {
    # The cluster's file arrives with the time of the user's computer. Only its change of status is on this clock.
    grep -qsF "$cluster" "$cluster_file" && [ -s "$python_path" ] &&
        [ -n "$(find "$python_path" -newermc "$cluster_file")" ]
}
has_skypilot() { grep -qsFf "$HOME/.sky/wheels/current_sky_wheel_hash" "$cluster_file"; }

use() {
    source "$bundle/secrets.sh"
    export PATH="${1%/*}:$PATH" PYTHONPATH="$bundle/code${PYTHONPATH:+:$PYTHONPATH}"
    unset VIRTUAL_ENV
    if [ -f "${1%/bin/*}/pyvenv.cfg" ]; then export VIRTUAL_ENV="${1%/bin/*}"; fi
    cd "$ORCH_SCRATCH"
}

rm -f "$state/started"
replace pid $$
replace deadline "$expires_at"
replace watch.json "$(cat "$bundle/watch.json")"
touch "$state/deadline.alive"
await has_keys_and_uv
if [ -d "$bundle/keys" ]; then cp -R "$bundle/keys/." "$HOME" && rm -r "$bundle/keys"; fi
rm -rf "$HOME/.sky/.runtime_files"  # SkyPilot leaves a second copy of the provider's key there.

# The watchdog comes first: whatever fails or hangs below, the machine is deleted.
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
fi

python=$(needs_compiler=$needs_compiler kernels=$bundle/kernels.txt \
    bash "$here/install.sh" "$bundle/requirements.txt" "$state/env" "$bundle/ranges.txt")

await has_skypilot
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
