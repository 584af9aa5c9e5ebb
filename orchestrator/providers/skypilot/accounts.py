"""Finds out which clouds this computer can rent from, and how to set up the others."""

import functools
import importlib.util
import re
from collections.abc import Sequence
from pathlib import Path

from orchestrator.messages.errors import OrchError, install_command, require_extra
from orchestrator.providers.base import Accounts
from orchestrator.providers.bootstrap.nodes import ACCOUNT_WIDE_APIS
from orchestrator.providers.skypilot import sdk
from orchestrator.providers.skypilot.clouds import CLOUDS, WELL_KNOWN, has_keys, validate_names
from orchestrator.system.threads import in_background
from orchestrator.text.cleaning import strip_control_codes

_CHECK_TIMEOUT_S = 45
# A first check enables GCP's APIs, which takes about a minute, and asks each of AWS's regions for its zones.
# Azure's check starts its command-line program several times.
_SLOW_CHECK_TIMEOUTS_S = {"aws": 180, "azure": 180, "gcp": 300}


def ready_providers(wanted: Sequence[str] = ()) -> Accounts:
    """Checks the `wanted` clouds, or else all of them.

    It contacts only the clouds whose keys are on this computer, and does not start SkyPilot's server.
    """
    names = validate_names(wanted) or list(CLOUDS)
    excluded = {name: why for name in names if (why := CLOUDS[name].terms.exclusion_reason)}
    names = [name for name in names if name not in excluded]
    with_keys = [name for name in names if has_keys(name)]
    checks = {name: in_background(_account_problem, name) for name in with_keys}
    problems = {name: problem for name, check in checks.items() if (problem := check.result())}
    ready = [name for name in with_keys if name not in problems]
    # Set-up advice is given for the clouds that the user named, or for the well-known ones if no cloud is ready.
    to_explain = names if wanted else () if ready else WELL_KNOWN
    install = "" if importlib.util.find_spec("sky") else f"run {install_command('cloud')}; then "
    missing = {name: f"not set up: {install}{CLOUDS[name].setup}" for name in to_explain if name not in with_keys}
    left_out = {name: f"left out: {why}" for name, why in excluded.items() if wanted or has_keys(name)}
    return Accounts(ready, problems | missing | left_out)


def is_any_cloud_set_up() -> bool:
    """Returns whether SkyPilot is installed and some cloud has keys here. The keys are not tried, so this is quick."""
    usable = (name for name, cloud in CLOUDS.items() if not cloud.terms.exclusion_reason)
    return importlib.util.find_spec("sky") is not None and any(map(has_keys, usable))


def _account_problem(name: str) -> str | None:
    """Tries the cloud's credentials, and returns what is wrong and how to fix it, or None if they work."""
    if name == "nebius" and not (Path.home() / ".nebius/credentials.json").exists():
        return f"With a token, a machine could delete itself for only 12 hours. To set it up, {CLOUDS[name].setup}"
    try:
        require_extra("cloud", "sky", f"Renting from {name}")
        sky = sdk.load()
        allowed = sky.skypilot_config.get_nested(("allowed_clouds",), None)
        if allowed is not None and name not in (cloud.lower() for cloud in allowed):
            return "not among `allowed_clouds` in ~/.sky/config.yaml"
        check = functools.partial(sdk.cloud(name).check_credentials, sky.clouds.cloud.CloudCapability.COMPUTE)
        timeout_s = _SLOW_CHECK_TIMEOUTS_S.get(name, _CHECK_TIMEOUT_S)
        works, reason = sdk.with_timeout(timeout_s, f"check the key for {name}", check)
        # SkyPilot's check passes any Verda key, and an AWS key that opens only a bucket.
        if works and name in ACCOUNT_WIDE_APIS:
            sdk.with_timeout(
                _CHECK_TIMEOUT_S, "use this key to rent", lambda: ACCOUNT_WIDE_APIS[name](name, {}).regions()
            )
    except OrchError as error:
        return str(error)
    if works:
        return None
    return f"{_summarise_reason(str(reason))}. To set it up, {CLOUDS[name].setup}"


def _summarise_reason(reason: str) -> str:
    """Returns the first line and the details of SkyPilot's message, without the many lines of advice between them."""
    lines = [line.strip() for line in strip_control_codes(reason).strip().splitlines()] or ["The check failed"]
    first = re.sub(r"\s*(Run the following|Credentials can be set).*", "", lines[0])
    details = [line for line in lines[1:] if line.startswith(("Details:", "Reason:"))]
    return " ".join([first, *details]).rstrip(".: ")
