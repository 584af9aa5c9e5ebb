"""A record is written without its None fields, so each such field needs a default for reading it back."""

import importlib
import pkgutil
from typing import get_args

import orchestrator
from orchestrator.runs.records.codec import Value


def with_subclasses(kind):
    return [kind, *(descendant for child in kind.__subclasses__() for descendant in with_subclasses(child))]


def test_no_field_that_may_be_empty_is_required():
    for module in pkgutil.walk_packages(orchestrator.__path__, "orchestrator."):
        if "skypilot" not in module.name and not module.name.endswith("__main__"):
            importlib.import_module(module.name)
    fields = [
        (kind.__name__, name, field) for kind in with_subclasses(Value) for name, field in kind.model_fields.items()
    ]
    assert len(fields) > 200
    assert [
        entry[:2] for entry in fields if entry[2].is_required() and type(None) in get_args(entry[2].annotation)
    ] == []
