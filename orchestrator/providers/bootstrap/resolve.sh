#!/usr/bin/env bash
# Resolve the version ranges in the file RANGES to the pinned versions, except where a provider's client needs others.
# Usage: resolve.sh UV RANGES OUTPUT
set -euo pipefail
cp "$(dirname "$0")/constraints.txt" "$3"  # uv keeps as many versions of an existing output file as it can.
"$1" pip compile --no-config --quiet --python-version 3.11 --no-header --no-annotate "$2" --output-file "$3" >/dev/null
