"""An `nvidia-smi` for hosts with no GPU, which answers `--query-gpu` as the real one does, from a table in a file."""

import secrets

COLUMNS = "index, uuid, name, memory.total, memory.used, utilization.gpu, compute_cap, driver_version, mig.mode.current"
_PROGRAM = """#!/bin/sh
awk -F ', ' -v asked="${1#--query-gpu=}" -v only="$4" '
    NR == 1 { for (i = 1; i <= NF; i++) at[$i] = i; n = split(asked, names, ","); next }
    only == "" || $1 == only { for (i = 1; i <= n; i++) printf "%s%s", $(at[names[i]]), i < n ? ", " : "\\n" }' 'TABLE'
"""


def program(table_path):
    """Returns the text of the shell script, which reads its table from `table_path`."""
    return _PROGRAM.replace("TABLE", str(table_path))


def gpu(name="NVIDIA GeForce RTX 4090", mib=24564, used=1, percent=0, capability=8.9, driver="580.65.06", mig="[N/A]"):
    """Returns one GPU's row for `table`."""
    return f"GPU-{secrets.token_hex(8)}", name, mib, used, percent, capability, driver, mig


def table(gpus):
    return "\n".join([COLUMNS, *(", ".join(map(str, (index, *row))) for index, row in enumerate(gpus)), ""])
