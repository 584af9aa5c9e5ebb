"""Convert a SkyPilot task to a recipe with a `command`."""

import math
import re
from typing import Any

from orchestrator.recipe.secrets import reference, replace_in_script
from orchestrator.scaffold.importing.conversion import Conversion
from orchestrator.text.secrets import WITHHELD_PREFIX, is_secret

# A script may read these variables of SkyPilot's, so the recipe defines them from those that orch sets.
_VARIABLES = {
    "SKYPILOT_NUM_GPUS_PER_NODE": "$ORCH_RANKS",
    "SKYPILOT_NUM_NODES": "${PET_NNODES:-1}",
    "SKYPILOT_NODE_RANK": "${PET_NODE_RANK:-0}",
    "SKYPILOT_NODE_IPS": "$(printf '%s\\n' ${SKYPILOT_NODE_IPS:-127.0.0.1})",
    "SKYPILOT_TASK_ID": "$ORCH_RUN",
}
_SETUP_VARIABLES = {
    f"SKYPILOT_SETUP_{name}": _VARIABLES[f"SKYPILOT_{name}"] for name in ("NUM_GPUS_PER_NODE", "NODE_RANK", "NODE_IPS")
}
_DISK = re.compile(r"(?P<number>[\d.]+) *(?P<unit>[MGT]?)[BI]?")
_GB_PER_UNIT = {"M": 1 / 1024, "G": 1, "": 1, "T": 1024}


def convert(conversion: Conversion) -> None:
    conversion.take("name")
    if isinstance(workdir := conversion.take("workdir"), dict):
        conversion.refuse("workdir", "orch uploads a folder, and clones no repository. Clone it, and name the folder.")
    elif workdir:
        conversion.set("workdir", conversion.resolve_path(workdir), "workdir")
    else:
        conversion.notes.append("The task has no workdir, and here the recipe's folder is uploaded. Keep that small.")
    if setup := conversion.take("setup"):
        used = {name: value for name, value in (_VARIABLES | _SETUP_VARIABLES).items() if name in setup}
        conversion.set("setup", _exports(used) + _without_secrets(conversion, "setup", setup), "setup")
    if run := conversion.take("run"):
        # All the variables are exported, since the command may start a file that reads them.
        conversion.set("command", _exports(_VARIABLES) + _without_secrets(conversion, "command", run), "run")
    variables, secrets = conversion.take("envs", {}), conversion.take("secrets", {})
    hidden = [name for name, value in variables.items() if value is None or is_secret(name, str(value))]
    conversion.set("env", {name: str(value) for name, value in variables.items() if name not in hidden} or None, "envs")
    wanted = [*hidden, *secrets]
    conversion.set("secrets", wanted or None, "taken from your shell, and never stored")
    _convert_resources(conversion, dict(conversion.take("resources", {})))
    conversion.carry("num_nodes", "compute.nodes")
    conversion.set("compute.hours", 1, "a guess: put the running time that you expect")
    conversion.notes += [
        "compute.hours is a guess, from which the plan's cost and the default budget follow. Correct it.",
        "Have the script save in $ORCH_CHECKPOINT_DIR and put its result in $ORCH_OUTPUT_DIR. Nothing else is kept.",
        "`setup` and `command` end at their first line that fails.",
    ]
    for key in ("file_mounts", "volumes"):
        if conversion.take(key):
            conversion.refuse(
                key, "orch mounts nothing. Put the files in workdir or fetch them in setup, and take this out."
            )
    conversion.refuse_if_set("service", "pool")


def _exports(variables: dict[str, str]) -> str:
    return "".join(f"export {name}={value}\n" for name, value in variables.items())


def _convert_resources(conversion: Conversion, resources: dict[str, Any]) -> None:
    choices = resources.pop("any_of", None) or resources.pop("ordered", None) or [{}]
    alternatives = [resources | choice for choice in choices]
    gpus, providers, regions = (list[str]() for _ in range(3))
    for choice in alternatives:
        gpus += _accelerators(choice.pop("accelerators", None))
        provider, *places = [part.strip(" *") for part in str(choice.pop("infra", None) or "").split("/")]
        providers.append(choice.pop("cloud", provider))
        region = choice.pop("region", next(filter(None, reversed(places)), ""))
        regions.append(choice.pop("zone", region))
    if not gpus:
        conversion.refuse("resources", "orch rents GPUs, and this task names no accelerators.")
    conversion.set("compute.gpus", list(dict.fromkeys(gpus)), "accelerators")
    for key, names in (("compute.providers", providers), ("compute.regions", regions)):
        conversion.set(key, list(dict.fromkeys(names)) if all(names) else None, "infra")
    spot = {bool(choice.pop("use_spot", False)) for choice in alternatives}
    conversion.set("compute.market", "auto" if len(spot) > 1 else "spot" if True in spot else "on-demand", "use_spot")
    if disks := [str(size) for choice in alternatives if (size := choice.pop("disk_size", None))]:
        conversion.set("compute.disk_gb", max(map(_gigabytes, disks)), "disk_size")
    for image in {str(image) for choice in alternatives if (image := choice.pop("image_id", None))}:
        if image.startswith("docker:"):
            conversion.set("compute.image", image.removeprefix("docker:"), "image_id")
        else:
            conversion.refuse("image_id", "orch takes a Docker image, and not a provider's own.")
    conversion.left_out += list(dict.fromkeys(f"resources.{key}" for choice in alternatives for key in choice))


def _without_secrets(conversion: Conversion, key: str, script: str) -> str:
    """Returns the script with each secret replaced by a reference to a variable, and notes what to export."""
    variables: dict[str, str] = {}

    def to_reference(label: str, secret: str) -> str:
        return reference(variables.setdefault(secret, f"{WITHHELD_PREFIX}{label}_{len(variables) + 1}"))

    script = replace_in_script(key, script, to_reference)
    conversion.notes += [
        f"A secret in `{key}` was not copied. Export it as {variable}." for variable in variables.values()
    ]
    return script


def _gigabytes(size: str) -> int:
    if not (match := _DISK.fullmatch(size.strip().upper())):
        raise ValueError(f"disk_size: {size}")
    return math.ceil(float(match["number"]) * _GB_PER_UNIT[match["unit"]])


def _accelerators(given: Any) -> list[str]:
    """Reads `A100:8`, a list or a set of such names, or `{A100: 8}`. Without a count, SkyPilot takes one GPU."""
    if isinstance(given, dict):
        given = [name if count is None else f"{name}:{count}" for name, count in given.items()]
    return [name if ":" in name else f"{name}:1" for name in ([given] if isinstance(given, str) else given or ())]
