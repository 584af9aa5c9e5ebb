# These functions set a job up where orch is a guest: on the user's own host, or at a cluster.
# They use $root, which is orch's one folder there, and $bundle, which is the job's folder inside it.
machine_files=$bundle/code/orchestrator/providers/bootstrap

# Give the job its own home folder, so that it neither reads the owner's keys nor writes among the owner's files.
leave_owners_home() {
    owners_home=${HOME:-/}
    for name in $(compgen -e); do
        case $name in
        XDG_* | *_CACHE | *_CACHE_DIR | *_CACHE_PATH | *_HOME | HF_TOKEN_PATH | WANDB_*DIR | UV_PYTHON_INSTALL_DIR | \
            TORCH_EXTENSIONS_DIR | AWS_PROFILE | AWS_*_FILE | SSH_AUTH_SOCK | PYTHONPATH | VIRTUAL_ENV | CONDA_PREFIX)
            [[ $name =~ ^(CUDA|JAVA)_HOME$ ]] || unset "$name" ;;
        esac
    done
    export HOME=$root/home
    mkdir -p "$HOME" "$root/envs"
}

# Set $python to a Python that has the job's packages. $1 names the GPU's generation and driver.
# Runs share an environment if they have the same pins, CPU architecture and $1, which decide torch's build. A lock lets
# only one run install at a time.
install_packages() {
    environment=$root/envs/$({ uname -m && echo "$1" | cut -d . -f 1,2 && cat "$machine_files/constraints.txt"; } | cksum)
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
}

# Activate the environment of $python, with the job's copy of orch.
activate() {
    export PATH="${python%/*}:$PATH" PYTHONPATH=$bundle/code
    if [ -f "${python%/bin/*}/pyvenv.cfg" ]; then export VIRTUAL_ENV=${python%/bin/*}; fi
    if [[ $python != "$root"/* ]]; then export PYTHONDONTWRITEBYTECODE=1; fi
}
