"""An `nvidia-smi` for hosts with no GPU. It answers `--query-gpu` in the real one's words, from a table in a file."""

import secrets

COLUMNS = "index, uuid, name, memory.total, memory.used, utilization.gpu, compute_cap"
_PROGRAM = """#!/bin/sh
[ "$2" = --format=csv,noheader,nounits ] || exit 2
awk -F ', ' -v asked="${1#--query-gpu=}" '
    NR == 1 { for (i = 1; i <= NF; i++) at[$i] = i; n = split(asked, names, ","); next }
    { for (i = 1; i <= n; i++) printf "%s%s", $(at[names[i]]), i < n ? ", " : "\\n" }' 'TABLE'
"""


def program(table_path):
    return _PROGRAM.replace("TABLE", str(table_path))


def gpu(name="NVIDIA GeForce RTX 4090", mib=24564, used=1, percent=0, capability=8.9):
    return {"uuid": f"GPU-{secrets.token_hex(8)}", "name": name, "mib": mib, "used": used, "percent": percent} | {
        "capability": capability
    }


def table(gpus):
    rows = (", ".join(map(str, (index, *each.values()))) for index, each in enumerate(gpus))
    return "\n".join([COLUMNS, *rows, ""])
