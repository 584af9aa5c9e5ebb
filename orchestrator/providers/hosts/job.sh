#!/usr/bin/env bash
# Set a job up on the user's own host, and run it. Usage: job.sh ROOT BUNDLE, where ROOT is orch's one folder there.
# This script inherits the sockets that claim the job's GPUs, and holds them for as long as it runs.
set -euo pipefail
root=$1
bundle=$2
machine_files=$bundle/code/orchestrator/providers/bootstrap
source "$bundle/settings.sh"
trap 'rm -rf "$bundle/scratch" "$TMPDIR" "$bundle/code"' EXIT
trap : TERM INT  # A worker that gets SIGTERM saves first, so its folder must not be removed yet.
trap '' HUP  # A shutdown sends SIGHUP along with SIGTERM. Every process started from here ignores SIGHUP too.
export ORCH_BEGAN_AT=$(date +%s.%N)
ulimit -S -n "$(ulimit -H -n)" || true

# The job gets its own home folder, so that it neither reads the owner's keys nor writes among the owner's files.
owners_home=$HOME
for name in $(compgen -e); do
    case $name in
    XDG_* | *_CACHE | *_CACHE_DIR | *_CACHE_PATH | *_HOME | HF_TOKEN_PATH | WANDB_*DIR | UV_PYTHON_INSTALL_DIR | \
        TORCH_EXTENSIONS_DIR | AWS_PROFILE | AWS_*_FILE | SSH_AUTH_SOCK | PYTHONPATH | VIRTUAL_ENV | CONDA_PREFIX)
        [[ $name =~ ^(CUDA|JAVA)_HOME$ ]] || unset "$name" ;;
    esac
done
export HOME=$root/home ORCH_SCRATCH=$bundle/scratch
mkdir -p "$HOME" "$TMPDIR" "$ORCH_SCRATCH" "$root/envs"

# Runs share a Python environment if they have the same pins, CPU architecture, GPU generation and driver, which decide
# torch's build. A lock lets only one run install at a time.
gpu=$(nvidia-smi --query-gpu=compute_cap,driver_version --format=csv,noheader -i "${CUDA_VISIBLE_DEVICES%%,*}")
environment=$root/envs/$({ uname -m && echo "$gpu" | cut -d . -f 1,2 && cat "$machine_files/constraints.txt"; } | cksum)
environment=${environment% *}
python=$(
    exec 9>"$root/envs/lock"
    flock 9
    if ! command -v uv >/dev/null; then
        PYTHONUSERBASE=$owners_home/.local python3 -B -m pip \
            install --quiet --disable-pip-version-check --target "$root/tools" uv >&2 ||
            echo "The host has no uv, and pip could not fetch it. Install uv there." >&2
    fi
    needs_compiler=$needs_compiler kernels=$bundle/kernels.txt \
        bash "$machine_files/install.sh" "$bundle/requirements.txt" "$environment"
)

export PATH="${python%/*}:$PATH" PYTHONPATH=$bundle/code
if [ -f "${python%/bin/*}/pyvenv.cfg" ]; then export VIRTUAL_ENV=${python%/bin/*}; fi
if [ "$python" != "$environment/bin/python" ]; then export PYTHONDONTWRITEBYTECODE=1; fi
cd "$ORCH_SCRATCH"
touch "$bundle/started"
"$python" "${arguments[@]}"
