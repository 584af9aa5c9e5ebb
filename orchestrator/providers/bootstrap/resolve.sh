#!/usr/bin/env bash
# Choose versions for RANGES: the pinned ones, except where a provider's client demands others.
# Usage: resolve.sh UV RANGES OUTPUT
set -euo pipefail
cp "$(dirname "$0")/constraints.txt" "$3"  # uv keeps whatever it can of an existing output.
"$1" pip compile --no-config --quiet --python-version 3.11 --no-header --no-annotate "$2" --output-file "$3" >/dev/null
