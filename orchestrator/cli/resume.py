"""`orch resume`: continues a stored run, with any changes that its checkpoints allow."""

from orchestrator.cli import common, output


def resume(
    run: common.RunArg,
    sets: common.SetOpt = None,
    store: common.StoreOpt = None,
    provider: common.ProviderOpt = None,
    detach: common.DetachOpt = False,
    yes: common.YesOpt = False,
    prices: common.PricesOpt = None,
    preempt_at: common.PreemptAtOpt = None,
    ranks: common.RanksOpt = None,
    as_json: common.JsonOpt = False,
    keep_failed: common.KeepFailedOpt = None,
) -> None:
    """Go on with a run, or take over one that is live.

    It never asks: it spends only the budget that was agreed at launch, or the one that you set here.
    """
    from orchestrator.cli.live import supervise_and_report
    from orchestrator.launch.options import LaunchOptions
    from orchestrator.launch.resume import resume_run
    from orchestrator.runs.locate import find_store

    opened_store = find_store(store, run)
    with output.show_progress(f"Taking over {run}"):
        options = LaunchOptions(
            provider=provider,
            prices=prices,
            preempt_at=common.parse_numbers(preempt_at, "--preempt-at"),
            ranks=common.parse_numbers(ranks, "--ranks"),
            detach=detach,
            keep_failed_minutes=keep_failed,
        )
        notices = resume_run(opened_store, run, sets or (), options)
    for notice in notices:
        output.show_notice(notice)
    supervise_and_report(opened_store, run, list(map(str, notices)), detached=detach, as_json=as_json)
