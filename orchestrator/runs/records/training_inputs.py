"""What a launch finds out about the data and the model, and stores so that every attempt trains the same way."""

from typing import Any

from orchestrator.runs.records.codec import Record, Value


class DerivedSetting(Value):
    """A setting that the recipe left unset, with the value that orch chose and the reason."""

    key: str
    value: bool | int | float
    why: str


class ImageProcessor(Value):
    """The settings of a model's processor for images, with the run's limit on pixels written into them."""

    model_type: str
    settings: dict[str, Any]  # This is the content of a preprocessor_config.json.
    options: dict[str, Any] = {}  # These are the plain values of a processor_config.json.
    patch_size: int  # The tower's patches are this many pixels wide.
    image_token: int  # The tower's output replaces the embeddings of this token.
    max_pixels: int | None = None

    def __hash__(self) -> int:
        return hash((self.model_type, self.max_pixels))


class ImageCounts(Value):
    """The images of prepared data. An image counts once for each training example that shows it."""

    shown: int = 0
    features: int = 0  # The tower fills this many tokens.
    patches: int = 0  # The tower reads this many patches.
    attended: int = 0  # This counts the pairs of patches that attend to each other.
    # These count the held-out examples too.
    most_patches: int = 0  # The largest image has this many patches.
    most_patches_in_sequence: int = 0
    stored: int = 0  # This many distinct images are stored.
    stored_bytes: int = 0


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
    images: ImageCounts | None = None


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
    has_images: bool = False  # The data has images, so the vision tower is run.
    image_processor: ImageProcessor | None = None  # Exports get this one in place of the base's.


DEFAULT_SETUP = ModelSetup()
