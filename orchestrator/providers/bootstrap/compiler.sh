#!/usr/bin/env bash
# Install what Triton and torch.compile build with: C and C++ compilers, and Python.h. Usage: compiler.sh PYTHON
set -uo pipefail
read -r version headers < <("$1" -I -c "import sysconfig as s; print(s.get_python_version(), s.get_path('include'))")

missing() {
    command -v gcc >/dev/null && command -v g++ >/dev/null || echo g++
    [ -f "$headers/Python.h" ] || echo "python$version-dev"  # Only a distribution's Python lacks its headers.
}

as_root=()
[ "$EUID" = 0 ] || as_root=(sudo -n)
apt() { "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive timeout 240 apt-get -qq -o DPkg::Lock::Timeout=60 "$@"; }

mapfile -t packages < <(missing)
# ORCH_GUEST is set on the user's own host, where nothing is installed as root.
if ((${#packages[@]})) && [ -z "${ORCH_GUEST:-}" ]; then
    apt update
    apt install -y --no-install-recommends "${packages[@]}" >/dev/null
fi
mapfile -t packages < <(missing)
if ((${#packages[@]})); then
    if [ -n "${ORCH_GUEST:-}" ]; then fix="Install that there"; else fix="Name an image with them in compute.image"; fi
    echo "The machine lacks ${packages[*]}, which compiled kernels need. $fix."
    exit 1
fi
