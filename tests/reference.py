"""Generates the manual's reference tables from the code. `python -m tests.reference` rewrites them.

A page asks for a table with `<!-- generated: NAME -->` and `<!-- end -->`, where NAME is a key of `TABLES`.
"""

import inspect
import re
from collections import defaultdict
from pathlib import Path
from typing import Literal, get_args, get_origin

import typer
import yaml

from orch import api
from orchestrator.cli.app import app
from orchestrator.data.rows import shapes
from orchestrator.planning.market import transfer
from orchestrator.pricing.disks import TARIFFS
from orchestrator.providers.skypilot.clouds import CLOUDS, GUIDE
from orchestrator.recipe.keys import SETTINGS
from orchestrator.scaffold.shipped import shipped_recipes
from orchestrator.system.gpus import GPUS

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
_TABLE = re.compile(r"(<!-- generated: ([\w ]+) -->\n).*?(?=<!-- end -->)", re.DOTALL)

# These are the `--json` keys that no file in tests/released/ records, by their place in a command's output.
# `launch` stands for a run's status, which several commands print. tests/released/test_surface.py checks each key.
UNRECORDED_JSON = {
    "launch": "job source_run eval_loss_before spares[] notes[] damage[] launched_by history[] kept_until result_step "
    "cooldown[] reward answer_tokens cut_off_share queue_reason",
    "launch.cooldown[]": "after_step last_step cause",
    "launch.history[]": "what by at",
    "launch.spares[]": "attempt provider region gpu gpu_count spot usd_per_hour machine ranks ended ready message",
    "doctor.checks[]": "seconds usd",
    "data": "split examples[] sources[] removed sampled_share undesirable_share batch_size derived images",
    "data.images": "shown tokens stored stored_bytes",
    "plan": "derived",
    "data --row": "where example[] examples[] warnings[]",
    "gc": "unclaimed[]",
    "plan.options[]": "steps tokens usd_per_million_tokens max_usd_per_hour disk_usd_per_hour address_usd_per_hour",
    "plan.options[].parts_usd": "evaluation disks addresses",
    "cost": "low_usd high_usd unsure_because[]",
    "cost (no run)": "store since until total_usd runs[] people[] providers[] billing_now[] usd_per_hour_now warnings",
    "cost (no run).runs[]": "run state launched_by created_at total_usd usd_per_million_tokens",
    "eval": "run step metric base tuned samples[]",
    "eval.base": "loss held_out_loss reward score score_range cut_off tasks",
    "eval.tuned": "loss held_out_loss reward score score_range cut_off tasks",
    "eval.samples[]": "prompt reference base tuned base_right tuned_right base_cut_off tuned_cut_off",
    "serve": "url model run api_key",
    "export": "url",
    "generate": "run path rows",
}
# The table leaves out the other places that hold a run's status, and objects whose keys are the user's own names.
_NOT_LISTED = ("resume", "cancel", "status.runs[]", "sweep.promoted", "sweep.trials[].values", "simulate.totals[].")


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(str(cell).replace("|", r"\|") for cell in line) + " |\n" for line in lines)


def _quoted(words):
    return " ".join(f"`{word}`" for word in words)


def _choices(kind):
    if get_origin(kind) is Literal:
        return [str(choice) for choice in get_args(kind)]
    return [choice for inner in get_args(kind) for choice in _choices(inner)]


def recipe_keys():
    rows = []
    for key, field in SETTINGS.items():
        unset = field.is_required() or field.default in (None, (), {})
        meaning, choices = " ".join(field.description.split()), _choices(field.annotation)
        if any(f"`{choice}`" not in meaning for choice in choices if choice != field.default):
            meaning += f" Values: {_quoted(choices)}."
        rows.append([f"`{key}`", "" if unset else f"`{str(field.default).lower()}`", meaning])
    return _table(["key", "default", "meaning"], rows)


def shipped():
    rows = []
    for name, about in shipped_recipes().items():
        recipe = yaml.safe_load((ROOT / "recipes" / f"{name}.yaml").read_text(encoding="utf-8"))
        data = recipe.get("data", {}).get("path")
        rows.append([f"[{name}](../../recipes/{name}.yaml)", about, f"`{data}`" if data else ""])
    return _table(["recipe", "what it does", "data"], rows)


def _options(command):
    return [parameter for parameter in command.params if parameter.param_type_name == "option"]


def _flag(option):
    return "/".join([option.opts[0], *option.secondary_opts])


def commands():
    rows = []
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [
            parameter.metavar or parameter.name.upper()
            for parameter in command.params
            if parameter.param_type_name == "argument"
        ]
        usage = " ".join([name, *arguments])
        rows.append([f"`{usage}`", command.help.splitlines()[0], _quoted(map(_flag, _options(command)))])
    return _table(["command", "what it does", "options"], rows)


def options():
    users = defaultdict(list)
    for name, command in typer.main.get_command(app).commands.items():
        for option in _options(command):
            value = "" if option.is_flag else option.metavar or "/".join(option.type_descriptor.choices or "N")
            default = "" if option.is_flag or option.default is None else f" Default: {option.default}."
            users[f"{_flag(option)} {value}".strip(), option.help + default].append(name)
    rows = [
        [f"`{usage}`", ", ".join(names) if len(names) < 4 else "several", meaning]
        for (usage, meaning), names in sorted(users.items())
    ]
    return _table(["option", "of", "meaning"], rows)


def python_functions():
    rows = []
    for function in (api.plan, api.launch, api.resume, api.cancel, api.status):
        first, *keywords = inspect.signature(function).parameters
        rows.append([f"`orch.{function.__name__}({first})`", _quoted(keywords)])
    return _table(["function", "keyword arguments"], rows)


def json_paths(facts):
    """Returns the path, such as `launch.attempts[].gpu`, of each fact about a `--json` key."""
    return {fact.removeprefix("json ").replace(" .", ".", 1) for fact in facts if fact.startswith("json ")}


def unrecorded_json_paths():
    return {f"{place}.{key.removesuffix('[]')}" for place, keys in UNRECORDED_JSON.items() for key in keys.split()}


def json_keys():
    recorded = (line for path in ROOT.glob("tests/released/*.txt") for line in path.read_text().splitlines())
    paths = json_paths(recorded) | unrecorded_json_paths()
    keys = defaultdict(set)
    for place, _, key in (path.rpartition(".") for path in paths):
        if not place.startswith(_NOT_LISTED):
            keys[place].add(key)
    rows = []
    for place, names in sorted(keys.items()):
        command, _, inside = place.partition(".")
        rows.append([command, inside and f"`{inside}`", f"`{' '.join(sorted(names))}`"])
    return _table(["command", "inside", "keys"], rows)


def providers():
    rows = []
    for name, cloud in CLOUDS.items():
        if not cloud.terms.exclusion_reason:
            features = (cloud.terms.spot, cloud.terms.multi_node, cloud.terms.images, cloud.autodown)
            setup = cloud.setup.replace(GUIDE, "[SkyPilot's guide][guide]")
            rows.append(
                [
                    f"`{name}`",
                    setup[0].upper() + setup[1:],
                    *("yes" if has_feature else "no" for has_feature in features),
                ]
            )
    table = _table(["provider", "set-up", "spot", "several nodes", "images", "autodown"], rows)
    return f"{table}\n[guide]: {GUIDE}\n"


def excluded_providers():
    rows = [
        [f"`{name}`", cloud.terms.exclusion_reason] for name, cloud in CLOUDS.items() if cloud.terms.exclusion_reason
    ]
    return _table(["left out", "why"], rows)


def gpus():
    sizes = defaultdict(list)
    for gpu in sorted(GPUS, key=lambda gpu: gpu.sold_gb):
        sizes[gpu.sold_gb].append(gpu.name)
    return _table(["memory in GB", "GPUs"], [[size, _quoted(names)] for size, names in sizes.items()])


def transfer_prices():
    def listed(prices):
        return ", ".join(f"`{name}` {usd:g}" for name, usd in prices.items())

    rows = [
        ["a GB that leaves a provider", listed(transfer._EGRESS_USD_PER_GB)],
        ["a GB between the regions of a bucket's provider", transfer._BETWEEN_REGIONS_USD_PER_GB],
        ["a GB stored for a month", listed(transfer._STORAGE_USD_PER_GB_MONTH)],
        ["an hour of a run's requests to S3", f"{transfer.StoreSite('s3').requests_usd_per_hour:.3f}"],
    ]
    return _table(["what is charged", "USD"], rows)


def disk_prices():
    rows = [
        [
            f"`{name}`",
            *(f"{usd:g}" for usd in (tariff.usd_per_gb_month, tariff.usd_per_disk_month, tariff.address_usd_per_hour)),
        ]
        for name, tariff in TARIFFS.items()
    ]
    return _table(["provider", "a GB for a month", "a disk's speed for a month", "an address for an hour"], rows)


def columns():
    return _table(["part", "column names"], [[part, _quoted(names)] for part, names in shapes.COLUMN_NAMES.items()])


TABLES = {
    "recipe keys": recipe_keys,
    "shipped recipes": shipped,
    "commands": commands,
    "options": options,
    "python functions": python_functions,
    "json keys": json_keys,
    "providers": providers,
    "barred providers": excluded_providers,
    "gpus": gpus,
    "transfer prices": transfer_prices,
    "disk prices": disk_prices,
    "columns": columns,
}


def pages():
    """Yields each page that has generated tables, with the text that it should have."""
    for path in sorted(DOCS.rglob("*.md")):
        text, count = _TABLE.subn(lambda match: match[1] + TABLES[match[2]](), path.read_text(encoding="utf-8"))
        if count:
            yield path, text


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text, encoding="utf-8")
