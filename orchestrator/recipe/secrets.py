"""Keep the secrets that a user wrote into a recipe out of everything that is stored or shown.

Loading a recipe withholds each secret: it replaces the secret with a reference like `${ORCH_SECRET_MY_KEY}`, and puts
the value in that environment variable of this process. From there the value travels as the variables under `secrets`
do, and the worker puts it back. The prefix keeps a job's own AWS key, say, from becoming the key with which orch opens
the bucket.
"""

import itertools
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from orchestrator.messages.errors import InputError
from orchestrator.recipe.rules import KeyPath, Problem
from orchestrator.recipe.schema import Recipe
from orchestrator.text.cleaning import Redactor
from orchestrator.text.secrets import WITHHELD_PREFIX, find_credentials, find_secrets, is_secret

_REFERENCE = re.compile(rf"\$\{{({WITHHELD_PREFIX}\w+)\}}")
_SCRIPTS = ("setup", "command")
_HIDDEN = "(hidden)"
# The shell's variables of these names are the user's own keys, which must not stand in for those of a job.
_ACCOUNT_KEY = re.compile(r"(AWS|AZURE|GOOGLE|RUNPOD|LAMBDA|VERDA|NEBIUS|SKYPILOT|ORCH_STORE)_")

# This callback takes a label and a secret, and returns the text to put in the secret's place.
Replace = Callable[[str, str], str]


def withhold(recipe: Recipe, stored: Recipe | None = None) -> Recipe:
    """Returns the recipe with references in place of its secrets.

    A value that is the same in `stored` is left alone.
    """
    return _replace_secrets(recipe, _store_in_environment, stored)


def without_secrets(recipe: Recipe) -> Recipe:
    """Returns the recipe with its secrets hidden, for showing.

    A recipe from the first release may still hold secrets.
    """
    return _replace_secrets(recipe, lambda label, secret: _HIDDEN, None)


def reveal_secrets(recipe: Recipe) -> Recipe:
    """Returns the recipe with the secrets put back, as far as this process has them. Use it only for comparing."""
    hook = recipe.notify.webhook
    if hook and hook.startswith(WITHHELD_PREFIX):
        recipe = recipe.changed("notify", webhook=os.environ.get(hook) or hook)
    return _with_texts(recipe, lambda key, text: with_secrets(text))


def withheld_values(recipe: Recipe) -> dict[str, str]:
    """Returns the variables that the recipe's references name. A variable that this process lacks has the value ""."""
    values = {name: os.environ.get(name, "") for _, name in _references(recipe)}
    for name, value in recipe.env.items():
        if (match := _REFERENCE.fullmatch(value)) and not _ACCOUNT_KEY.match(name):
            values[match[1]] = values[match[1]] or os.environ.get(name, "")
    return values


def missing_secrets(recipe: Recipe) -> Iterator[str]:
    """Yields what to do about each withheld secret that this process lacks."""
    values = withheld_values(recipe)
    for key, variable in _references(recipe):
        if not values[variable]:
            name = key.removeprefix("env.")
            is_own_name = recipe.env.get(name) == reference(variable) and not _ACCOUNT_KEY.match(name)
            yield (
                f"The secret in `{key}` is not stored with the run, and this shell does not have it. "
                f"Run `export {name if is_own_name else variable}=...`, or give it again with --set {key}=..."
            )


def job_env(recipe: Recipe) -> dict[str, str]:
    """Returns the recipe's `env` with its secrets put back."""
    if problem := next(missing_secrets(recipe), None):
        raise InputError(problem)
    values = withheld_values(recipe)
    return {name: _REFERENCE.sub(lambda match: values[match[1]], value) for name, value in recipe.env.items()}


def with_secrets(text: str) -> str:
    """Returns the text with the secrets put back, as far as this process has them."""
    return _REFERENCE.sub(lambda match: os.environ.get(match[1]) or match[0], text)


def reference(variable: str) -> str:
    return f"${{{variable}}}"


def is_withheld(value: str) -> bool:
    return bool(_REFERENCE.search(value))


def redactor_for(*recipes: Recipe) -> Redactor:
    """Returns a redactor that knows this process's secrets and those of the recipes, with their webhooks."""
    env, named, literal = dict(os.environ), list[str](), list[str]()

    def collect(label: str, secret: str) -> str:
        literal.append(secret)
        return secret

    for recipe in recipes:
        _replace_secrets(recipe, collect, None)
        env |= withheld_values(recipe)
        named += [*recipe.secrets, recipe.notify.webhook or ""]
    return Redactor(env | {f"{WITHHELD_PREFIX} {number}": value for number, value in enumerate(literal)}, named)


def misplaced_secrets(settings: Any, path: KeyPath = ()) -> Iterator[Problem]:
    """Yields a problem for each credential in a setting whose secrets are not withheld, since it would be stored."""
    if path[:1] in [("env",), ("notify",), ("sweep",), *((key,) for key in _SCRIPTS)]:
        return
    if isinstance(settings, str) and any(find_credentials(settings)):
        key = ".".join(part for part in path if isinstance(part, str))
        advice = "Leave it out: orch uses the keys of your shell, and sends the variables that `secrets` names."
        yield path, f"{key} holds a password or a token, which would be stored with the run. {advice}"
    elif isinstance(settings, dict | list):
        for part, value in settings.items() if isinstance(settings, dict) else enumerate(settings):
            yield from misplaced_secrets(value, (*path, part))


def replace_in_script(key: str, text: str, replace: Replace) -> str:
    """Returns a `setup` or a `command` with each of its secrets replaced."""
    pieces, position = [], 0
    for start, end in find_secrets(text):
        pieces += [text[position:start], replace(key.upper(), text[start:end])]
        position = end
    return "".join([*pieces, text[position:]])


def _replace_secrets(recipe: Recipe, replace: Replace, stored: Recipe | None) -> Recipe:
    """Applies `replace` to each secret of the recipe, except in the values that are the same in `stored`."""
    before = _texts(stored) if stored else {}

    def change(key: str, text: str) -> str:
        name = key.removeprefix("env.")
        if text == before.get(key):
            return text
        if name == key:
            return replace_in_script(key, text, replace)
        is_named = name in recipe.secrets and text and not is_withheld(text)
        return replace(name, with_secrets(text)) if is_named or is_secret(name, text) else text

    hook = recipe.notify.webhook
    if hook and "://" in hook and not (stored and stored.notify.webhook == hook):
        # The URL is a secret, since whoever has it can post to it. This setting takes a variable's bare name.
        recipe = recipe.changed("notify", webhook=_REFERENCE.sub(r"\1", replace("WEBHOOK", hook)))
    return _with_texts(recipe, change)


def _with_texts(recipe: Recipe, change: Callable[[str, str], str]) -> Recipe:
    """Applies `change` to the dotted key and the text of each variable, each script and each choice of a sweep."""
    changes: dict[str, object] = {key: change(key, text) for key in _SCRIPTS if (text := getattr(recipe, key))}
    changes["env"] = {name: change(f"env.{name}", value) for name, value in recipe.env.items()}
    if recipe.sweep:
        parameters = {
            key: tuple(change(key, choice) if isinstance(choice, str) else choice for choice in choices)
            if isinstance(choices, tuple)
            else choices
            for key, choices in recipe.sweep.parameters.items()
        }
        changes["sweep"] = recipe.sweep.model_copy(update={"parameters": parameters})
    return recipe.model_copy(update=changes)


def _store_in_environment(label: str, secret: str) -> str:
    """Puts the secret in an environment variable, and returns the reference to it.

    If the label's variable already holds another value, a number is added to its name.
    """
    if "\0" in secret:
        raise InputError(f"The value of {label} holds a NUL character, which no variable can.")
    stem = WITHHELD_PREFIX + re.sub(r"\W", "_", label, flags=re.ASCII)
    names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    return reference(next(name for name in names if os.environ.setdefault(name, secret) == secret))


def _texts(recipe: Recipe) -> dict[str, str]:
    """Returns the recipe's variables and scripts by dotted key."""
    variables = {f"env.{name}": value for name, value in recipe.env.items()}
    return variables | {key: getattr(recipe, key) or "" for key in _SCRIPTS}


def _references(recipe: Recipe) -> list[tuple[str, str]]:
    """Returns the dotted key and the variable's name of each reference in the recipe."""
    return [(key, name) for key, text in _texts(recipe).items() for name in dict.fromkeys(_REFERENCE.findall(text))]
