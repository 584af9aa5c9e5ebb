"""Store a local sweep whose machine has a price, so that its budget matters."""

from dataclasses import replace

from orchestrator.experiments.sweep.prepare import create_sweep, prepare_sweep


def create_priced(request, usd_per_hour, kills=None, **figures):
    """`kills` maps a trial's number to the steps after which its worker is killed."""
    launch_plan, trials = prepare_sweep(request), []
    for number, trial in enumerate(launch_plan.trials, 1):
        (free,) = trial.spec.candidates
        candidate = free.replace(
            offer=free.offer.replace(
                spot=True, usd_per_hour=usd_per_hour, capabilities=free.offer.capabilities.replace(billed=True)
            ),
            **figures,
        )
        spec = trial.spec.replace(candidates=(candidate,), preempt_at=(kills or {}).get(number, ()))
        trials.append(replace(trial, spec=spec))
    create_sweep(replace(launch_plan, trials=trials))
    return launch_plan.store, launch_plan.sweep
