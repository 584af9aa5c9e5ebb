#!/usr/bin/env bash
# Print the path of a Python that has the pinned REQUIREMENTS, making one in FOLDER if the machine has none.
# Usage: [needs_compiler=1] [kernels=FILE] [gpu=GPU] install.sh REQUIREMENTS FOLDER [RANGES]
# If the file RANGES exists, its version ranges are installed instead, at the pinned versions where possible.
# Where the GPUs are on another computer, `gpu` describes them: `amd`, or NVIDIA's "CAPABILITY, DRIVER".
# The packages in `kernels` only make a GPU faster, so the job goes on if they or a compiler cannot be installed.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
requirements=$1
folder=$2
ranges=${3:-}

# Set $python to a Python that already has the pinned versions. The images in docker/ have one in /opt/orch-env.
find_python() {
    while read -r python; do
        if "$python" -I "$here/has_pins.py" "$requirements" 2>/dev/null; then
            echo "$python already has the pinned versions." >&2
            return
        fi
    done < <(printf '%s\n' "$folder/bin/python" /opt/orch-env/bin/python && type -aP python3)
    return 1
}

# Choose the build of the pinned torch. The default, for CUDA 13.0, needs driver 580 and Turing (7.5) or later.
# The build for CUDA 12.6 needs driver 525, and has no kernels past Hopper (9.0). uv's `--torch-backend auto` will not
# do, since it looks only at the driver.
choose_build() {
    local capability driver
    IFS=', ' read -r capability driver <<<"$nvidia"
    capability=${capability/./} driver=${driver%%.*}
    if ((capability >= 75 && driver >= 580)); then
        build=()
    elif ((capability < 100 && driver >= 525)); then
        build=(--torch-backend cu126)
    else
        echo "The machine's NVIDIA driver, $driver, is too old for any build of torch that runs on its GPU." >&2
        return 1
    fi
}

# Nothing is compiled to bytecode here: a job imports about a fifth of these files. See precompile.sh.
install() { "$uv" pip install --no-config --python "$python" "$@" >&2; }
install_pins() { install --constraint "$here/constraints.txt" --requirement "$1" "${build[@]}"; }

nvidia= build=()
if grep -q '^torch==' "$requirements"; then
    # On the user's own host, where ORCH_GUEST is set, the job's GPU may not be the first.
    nvidia=${gpu:-$(timeout 60 nvidia-smi --query-gpu=compute_cap,driver_version --format=csv,noheader \
        ${ORCH_GUEST:+${CUDA_VISIBLE_DEVICES:+-i "${CUDA_VISIBLE_DEVICES%%,*}"}} 2>/dev/null || true)}
    [[ $nvidia =~ ^[0-9]+\.[0-9],\ [0-9] ]] || nvidia=
    # /dev/kfd is the device of AMD's GPU driver.
    if [ -z "$nvidia" ] && [[ -e /dev/kfd || ${gpu:-} = amd ]]; then build=(--torch-backend rocm7.2); fi
fi
if ! [ -f "${kernels:-}" ] || [ -z "$nvidia${build[*]}" ]; then kernels=; fi
wants_compiler=${needs_compiler:-}$kernels
# A job that runs the user's command always gets DeepSpeed. DeepSpeed and the user's own kernels may want a compiler.
if [ -n "$nvidia${build[*]}" ] && grep -q '^deepspeed==' "$requirements"; then wants_compiler=1; fi

# SkyPilot's own set-up has installed uv, which also downloads Python if necessary.
uv=$(PATH="$HOME/.local/bin:$PATH" command -v uv || echo uv)
found=1
find_python || found= python=$folder/bin/python
if [ -n "$nvidia" ] && [ "$python" = "$folder/bin/python" ]; then choose_build; fi
[ -x "$python" ] || "$uv" venv --no-config --seed --python 3.11 "$folder" >&2

if [ -n "$wants_compiler" ]; then bash "$here/compiler.sh" "$python" >&2 & fi
if [ -z "$found" ] && [ -f "$ranges" ]; then
    bash "$here/resolve.sh" "$uv" "$ranges" "$folder/resolved.txt" >&2
    install --no-deps --requirement "$folder/resolved.txt"
elif [ -z "$found" ]; then
    install_pins "$requirements"
fi
# The kernels go only into orch's environment. A Python that came with the image is left as it is.
if [ -n "$kernels" ] && [ "$python" = "$folder/bin/python" ]; then install_pins "$kernels" || true; fi
if [ -n "$wants_compiler" ]; then wait $! || [ -z "${needs_compiler:-}" ]; fi
echo "$python"
