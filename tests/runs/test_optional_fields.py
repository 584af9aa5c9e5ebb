"""A record is written without its empty fields, so each of those must have a default to be read back by."""

import importlib
import pkgutil
from typing import get_args

import orchestrator
from orchestrator.runs.records.codec import Value


def kinds_of(kind):
    return [kind, *(each for child in kind.__subclasses__() for each in kinds_of(child))]


def test_no_field_that_may_be_empty_is_required():
    for module in pkgutil.walk_packages(orchestrator.__path__, "orchestrator."):
        if "skypilot" not in module.name and not module.name.endswith("__main__"):
            importlib.import_module(module.name)
    fields = [(kind.__name__, name, field) for kind in kinds_of(Value) for name, field in kind.model_fields.items()]
    assert len(fields) > 200
    assert [each[:2] for each in fields if each[2].is_required() and type(None) in get_args(each[2].annotation)] == []
