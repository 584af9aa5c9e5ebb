# This function runs a job's worker on one node of an allocation. It uses guest.sh, and these variables:
# $python, $arguments, $temporary (a folder), $node (its rank), $nodes (their number) and $address (where they reach it).

# Return the worker's status: 0 if the job is over, and 75 if it goes on in another allocation.
run_node() {
    ulimit -S -n "$(ulimit -H -n)" || true
    # Each node has folders of its own, since the disk may be shared. Jobs put sockets in TMPDIR, so its path is short.
    export ORCH_SCRATCH=$bundle/scratch/$node TMPDIR=$temporary/$node
    export TRITON_CACHE_DIR=$ORCH_SCRATCH/triton
    rm -rf "$ORCH_SCRATCH" "$TMPDIR"
    mkdir -p "$ORCH_SCRATCH" "$TMPDIR"
    activate
    cd "$ORCH_SCRATCH"
    "$python" -m trainers.worker.allocation "${arguments[@]:2}" --node "$node" --nodes "$nodes" --address "$address" &
    local worker=$! status
    # The worker saves when it gets SIGTERM, and is waited for. A signal also ends `wait`, which is then called again.
    trap 'kill -TERM $worker 2>/dev/null || true' TERM
    while kill -0 $worker 2>/dev/null; do wait $worker || true; done
    wait $worker && status=0 || status=$?
    return $status
}
