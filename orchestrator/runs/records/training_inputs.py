"""What a launch finds out about the data and the model, and stores so that every attempt trains the same way."""

from orchestrator.runs.records.codec import Record, Value


class Derived(Value):
    """A value that the recipe left unset."""

    key: str
    value: bool | int | float
    why: str


class DataInfo(Record):
    """Prepared data. Written last under `_data/<fingerprint>/`, where it commits the shards."""

    fingerprint: str
    rows: int  # Input rows.
    tokens: int
    trained_tokens: int
    skipped: int  # Rows with nothing to train.
    truncated: int
    sequences: int  # For training, after packing.
    eval_sequences: int
    seq_len: int
    stop_tokens: tuple[int, ...] = ()  # Those that the model is trained to hand the turn back with.
    added_tokens: tuple[int, ...] = ()  # Of the tokenizer's added ones: those in the data, and `data.add_tokens`.
    highest_token: int = 0
    examples: int = 0  # For training, before packing. A pair counts once.
    removed: int = 0  # Rows that are not trained, since they are evaluated or are copies of rows that are.
    sampled_share: float = 1.0  # Of the sources' rows, under `data.sample_rows`.
    derived: tuple[Derived, ...] = ()


class ModelSetup(Value):
    """What the laptop found out about the model, so that every attempt and every export builds the same one."""

    first_release: bool = False  # It trained a multimodal checkpoint's causal class, and did not set towers apart.
    vocabulary: int = 0  # Where it grows to hold the tokenizer. The new rows start afresh, and learn.
    rows: tuple[int, ...] = ()  # Other tokens whose rows learn, under any method.
    fresh_rows: tuple[int, ...] = ()  # Those of them that the base never trained, and that start afresh.
    quantises_experts: bool = False  # If the method has 4-bit weights at all.
    linear_attention: bool = False  # Machines install its kernels.
    # Runs from before version 0.3 have none of the following, and go on without.
    caps_attention: bool = False  # Its attention's scores are capped, as its config says.
    overflows_fp16: bool = False
    balances_experts: bool = False  # Its routers learn a load-balancing loss too.
    closing_token: int | None = None  # It is trained after a stop token that an adapter's base does not know.
    new_stops: tuple[int, ...] = ()  # Those stop tokens.


USUAL_SETUP = ModelSetup()
