"""Stores a local sweep whose machine has a price, so that its budget matters."""

from dataclasses import replace

from orchestrator.experiments.sweep.prepare import create_sweep, prepare_sweep


def create_priced(request, usd_per_hour, kills=None, **candidate_fields):
    """Returns the store and the sweep. `kills` maps a trial's number to the steps after which its worker is killed."""
    sweep_plan, trials = prepare_sweep(request), []
    for number, trial in enumerate(sweep_plan.trials, 1):
        (free,) = trial.spec.candidates
        candidate = free.replace(
            offer=free.offer.replace(
                spot=True, usd_per_hour=usd_per_hour, capabilities=free.offer.capabilities.replace(billed=True)
            ),
            **candidate_fields,
        )
        spec = trial.spec.replace(candidates=(candidate,), preempt_at=(kills or {}).get(number, ()))
        trials.append(replace(trial, spec=spec))
    create_sweep(replace(sweep_plan, trials=trials))
    return sweep_plan.store, sweep_plan.sweep
