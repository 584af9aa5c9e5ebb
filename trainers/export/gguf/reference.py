"""Computes what the trained model and its base predict on some of the run's rows, for a GGUF file to be compared with.

A model runs in fp32 with one layer in memory at a time, so it may be far larger than the RAM.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from orchestrator.data.prepared.reader import PackedSequence
from orchestrator.models.parts import layer_number
from trainers.export.merge import pad_rows
from trainers.train.batches import examples_of
from trainers.train.modeling.base import Base
from trainers.train.modeling.parts import tower_predicate
from trainers.train.modeling.stored_weights import (
    StoredWeights,
    assign_tensors,
    distinct_tensors,
    model_without_weights,
)

_MAX_TARGETS, _MAX_TARGETS_PER_EXAMPLE = 256, 48
_MAX_PADDED_TOKENS, _MAX_EXAMPLE_TOKENS = 4096, 1024


class Probe(NamedTuple):
    """The start of one example, and the positions of the trained tokens in it that are compared."""

    tokens: list[int]
    targets: list[int]
    sign: int  # This is -1 for a rejected answer, which training made less likely, and otherwise 1.


def choose_probes(sequences: Sequence[PackedSequence], sides: int) -> list[Probe]:
    """Returns probes for as many rows as fit the limits. A row has `sides` consecutive examples."""
    examples, probes = examples_of(sequences), list[Probe]()
    for start in range(0, len(examples), sides):
        row = []
        for side, (tokens, trained, *_) in enumerate(examples[start : start + sides]):
            targets = np.flatnonzero(trained)[:_MAX_TARGETS_PER_EXAMPLE]
            targets = targets[targets < targets[:1] + _MAX_EXAMPLE_TOKENS // 2] if len(targets) else targets
            if len(targets):
                first = max(0, targets[-1] + 1 - _MAX_EXAMPLE_TOKENS)  # A very long prompt loses its start.
                row.append(Probe(tokens[first : targets[-1] + 1].tolist(), (targets - first).tolist(), (1, -1)[side]))
        wider = probes + row
        if len(wider) * max((len(probe.tokens) for probe in wider), default=0) > _MAX_PADDED_TOKENS:
            continue
        probes = wider
        if sum(len(probe.targets) for probe in probes) >= _MAX_TARGETS:
            break
    return probes


@torch.no_grad()
def log_probs(base: Base, probes: Sequence[Probe]) -> torch.Tensor:
    """Returns the model's log-probabilities over its vocabulary, with a row for each target of each probe."""
    model = _layer_by_layer(base)
    # Padding on the right needs no mask, since no token attends to a later one.
    tokens = pad_sequence([torch.tensor(probe.tokens) for probe in probes], batch_first=True)
    rows, columns = zip(*((row, at - 1) for row, probe in enumerate(probes) for at in probe.targets), strict=True)
    head = model.get_output_embeddings()
    head.register_forward_pre_hook(lambda _, inputs: inputs[0][list(rows), list(columns)][None])
    logits: torch.Tensor = model(input_ids=tokens, use_cache=False).logits[0]
    return logits.float().log_softmax(-1)


def _layer_by_layer(base: Base) -> Any:
    """Returns a model that reads each layer's weights just before it runs the layer, and drops them afterwards."""
    model = model_without_weights(base, torch.float32, **base.exact_attention())
    stored, empty, is_tower = StoredWeights(base, torch.float32), distinct_tensors(model), tower_predicate(model)
    names_by_layer = defaultdict(set)
    for name in (name for name in empty if not is_tower(name)):
        number = layer_number(name)
        names_by_layer["" if number is None else f"{name.partition(f'.{number}.')[0]}.{number}"].add(name)

    def load(names: set[str], *_: Any) -> None:
        for layer in stored.layers(names):
            assign_tensors(model, {name: pad_rows(tensor, empty[name].shape) for name, tensor in layer.items()})

    def drop(names: set[str], *_: Any) -> None:
        assign_tensors(model, {name: empty[name] for name in names})

    load(names_by_layer.pop(""))
    model.tie_weights()
    for path, names in names_by_layer.items():
        model.get_submodule(path).register_forward_pre_hook(partial(load, names))
        model.get_submodule(path).register_forward_hook(partial(drop, names))
    return model.eval()
