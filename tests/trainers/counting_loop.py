"""Provides a script on `orch.Loop` that starts as fast as torch does, and that fails if a step is lost or repeated."""

COUNTING_LOOP = """
    import os, time, torch, torch.distributed as dist
    from orch import Loop

    ranks = int(os.environ.get("WORLD_SIZE", 1))
    if ranks > 1:
        dist.init_process_group("gloo")
    rank = dist.get_rank() if ranks > 1 else 0
    state = {"sum": torch.zeros((), dtype=torch.int64)}
    with Loop({"state": state}) as loop:
        print(f"rank {rank} of {ranks} starts at {loop.step} as {os.getpid()}")
        for step in loop.steps(int(os.environ.get("STEPS", 10**9)), steps_per_epoch=6.5):
            state["sum"] += step
            assert state["sum"] == step * (step + 1) // 2
            if f"{rank}:{step}" == os.environ.get("FAIL_AT"):
                raise eval(os.environ["FAIL_WITH"])
            if ranks > 1:
                dist.all_reduce(torch.ones(1))
            loop.log(loss=1 / step, tokens=10)
            time.sleep(1.1 if (rank, step) == (1, 2) else 0.02)  # Ranks vote at once after a long step.
    print("the loop is over")
"""
