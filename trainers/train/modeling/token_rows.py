"""Initialises the embedding rows of tokens that the base never trained, and lets them learn beside an adapter.

PEFT's layer for this copies the whole table in each pass, and takes the gradient of all of it. Here the frozen rows are
zeroed and separate trained rows are added, which computes the same. They are exported in PEFT's format.
"""

from typing import Any

import torch
from peft.utils.integrations import gather_params_ctx
from torch import nn
from torch.nn.functional import embedding, linear

from orchestrator.models.parts import includes_embeddings
from orchestrator.recipe.schema import Recipe
from trainers.train.modeling.base import Base
from trainers.train.modeling.parts import unwrap_peft

ROWS = "trained_rows"  # This is the name of the parameter that holds a table's trained rows.


def embedding_tables(lm: Any) -> list[Any]:
    """Returns the input embeddings, and also the output layer if its weight is not tied to them."""
    table, head = unwrap_peft(lm).get_input_embeddings(), unwrap_peft(lm).get_output_embeddings()
    return [table] if head is None or head.weight is table.weight else [table, head]


def rows_in_adapter(base: Base, recipe: Recipe) -> list[int]:
    """Returns the tokens whose rows the adapter trains. PEFT cannot do that if the tables themselves have adapters."""
    if not recipe.training.adapter or includes_embeddings(recipe.lora.targets):
        return []
    size = base.config().get_text_config().vocab_size if base.setup.vocabulary else 0
    return [*base.setup.rows, *range(size, base.setup.vocabulary)]


@torch.no_grad()
def initialise_fresh_rows(lm: Any, base: Base) -> None:
    """Sets each row in `base.row_sources` to the mean of its sources, or of all rows if it has none."""
    for table in embedding_tables(lm):
        with gather_params_ctx(table.weight):
            weight = table.weight.data
            average = weight[: base.config().get_text_config().vocab_size].mean(0, dtype=torch.float32)
            for token, sources in base.row_sources.items():
                weight[token] = weight[sources].float().mean(0) if sources else average


@torch.no_grad()
def add_rows(lm: Any, tokens: list[int], *, fp32: bool) -> None:
    """Makes these tokens' rows trainable. Call it after adding the adapters, which freezes every existing parameter."""
    lm = unwrap_peft(lm)
    table, head, tables = lm.get_input_embeddings(), lm.get_output_embeddings(), embedding_tables(lm)
    for module in tables:
        with gather_params_ctx(module.weight):
            ids = torch.tensor(tokens, device=module.weight.device)
            rows = module.weight.data[ids]
            module.weight.data[ids] = 0
        setattr(module, ROWS, nn.Parameter(rows.float() if fp32 else rows))
    if len(tables) == 1:
        setattr(head, ROWS, getattr(table, ROWS))
    for module, hook in ((table, _look_up), (head, _add_logits)):
        module.register_buffer("row_ids", ids, persistent=False)
        module.register_forward_hook(hook)


def _look_up(table: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
    """A forward hook that adds the trained rows to the embeddings' output."""
    tokens, ids = inputs[0].contiguous(), table.row_ids
    slots = torch.searchsorted(ids, tokens).clamp(max=len(ids) - 1)
    rows: torch.Tensor = embedding(slots, getattr(table, ROWS)).to(output.dtype) * (ids[slots] == tokens).unsqueeze(-1)
    return output + rows * torch.as_tensor(getattr(table, "embed_scale", 1)).to(output.dtype)


def _add_logits(head: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
    """A forward hook that adds the trained rows' logits to the output layer's."""
    if len(inputs) > 1:  # Given a batch, the head returned the loss, which already includes the trained rows.
        return output
    return output.index_add(-1, head.row_ids, row_logits(head, inputs[0]).to(output.dtype))


def row_logits(head: Any, hidden: torch.Tensor) -> torch.Tensor:
    return linear(hidden, getattr(head, ROWS).to(hidden.dtype))
