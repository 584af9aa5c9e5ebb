#!/usr/bin/env bash
# Compile to bytecode, on spare cores, the libraries that a trainer is about to import. Usage: precompile.sh ENVIRONMENT
# A first import of torch and transformers spends two thirds of its time compiling, on one core. Nothing waits for this
# script: Python writes each compiled file atomically, and a job compiles whatever is still missing.
set -uo pipefail
cd "$1"/lib/python3*/site-packages || exit 0

# A trainer imports most of the files in these folders, and few in the others. It begins with the core of torch, which
# it would reach before this script did, and then comes to these in about this order.
folders=(
    transformers/utils accelerate mpmath
    sympy/{core,polys,functions,printing,matrices,solvers,simplify,series,sets,ntheory,integrals,geometry}
    torch/fx/experimental torch/distributed/{tensor,fsdp} torch/_dynamo torch/_functorch
    transformers/{generation,integrations,quantizers} peft
)
cores=$(nproc)
processes=$((cores > 8 ? 8 : cores - 1))
((processes)) || exit 0
find "${folders[@]}" \( -name tests -o -name benchmarks \) -prune -o -name '*.py' -print0 2>/dev/null |
    nice -n 19 xargs -0 -r -n 40 -P "$processes" "$1/bin/python" -I -S -m compileall -qq
