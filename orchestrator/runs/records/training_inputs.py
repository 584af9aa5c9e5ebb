"""What a launch finds out about the data and the model, and stores so that every attempt trains the same way."""

from orchestrator.runs.records.codec import Record, Value


class DerivedSetting(Value):
    """A setting that the recipe left unset, with the value that orch chose and the reason."""

    key: str
    value: bool | int | float
    why: str


class DataInfo(Record):
    """A description of prepared data. It is written last under `_data/<fingerprint>/`, which commits the shards."""

    fingerprint: str
    rows: int  # This counts the rows of the input.
    tokens: int
    trained_tokens: int
    skipped: int  # This counts the rows that had nothing to train on.
    truncated: int
    sequences: int  # This counts the training sequences, after packing.
    eval_sequences: int
    seq_len: int
    stop_tokens: tuple[int, ...] = ()  # The model is trained to end its turn with these tokens.
    # These are the tokenizer's added tokens that occur in the data or in `data.add_tokens`.
    added_tokens: tuple[int, ...] = ()
    highest_token: int = 0
    examples: int = 0  # This counts the training examples, before packing. A preference pair counts once.
    # This counts the rows left out of training because they are evaluation rows, or copies of them.
    removed: int = 0
    sampled_share: float = 1.0  # `data.sample_rows` kept this share of the sources' rows.
    undesirable_share: float = 0.0  # This share of the rows is labelled false, for KTO.
    derived: tuple[DerivedSetting, ...] = ()


class ModelSetup(Value):
    """What the launch found out about the model, so that every attempt and every export builds the same one."""

    # The run is from the first release, which trained a multimodal checkpoint's causal-LM class and did not treat its
    # vision and audio towers separately.
    first_release: bool = False
    # The embeddings grow to this size to hold the tokenizer. The new rows are initialised and trained.
    vocabulary: int = 0
    rows: tuple[int, ...] = ()  # The embedding rows of these further tokens are trained too, under any method.
    # The base model never trained this subset of `rows`, so it is initialised anew.
    fresh_rows: tuple[int, ...] = ()
    quantises_experts: bool = False  # The experts' weights are quantised too, if the method uses 4-bit weights.
    linear_attention: bool = False  # The model has linear attention, whose kernels the machines install.
    # Runs from before version 0.3 stored none of the following, and continue with these defaults.
    caps_attention: bool = False  # Attention scores are soft-capped, as the model's config says.
    overflows_fp16: bool = False
    balances_experts: bool = False  # The routers of its experts are trained with a load-balancing loss too.
    closing_token: int | None = None  # This token is trained to follow each of `new_stops`.
    new_stops: tuple[int, ...] = ()  # An adapter's base model does not know these stop tokens.


DEFAULT_SETUP = ModelSetup()
