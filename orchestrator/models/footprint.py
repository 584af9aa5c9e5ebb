"""The sizes that the trainer works with, shared so that the planner's memory estimates use the same ones."""

LOGITS_PER_CHUNK = 2**26
SINK_WIDTH = 8  # A head is widened by this much to carry its attention sink. Fused kernels need multiples of 8.
WIDEST_FLASH_HEAD = 256  # FlashAttention takes no head with more dimensions than this.
FP8_MULTIPLE = 16  # Every dimension of an fp8 matrix product must be a multiple of this.
GROUPED_MULTIPLE = 8  # The rank of an adapter on experts is padded to a multiple of this, as grouped products need.
MLP_TILES = 16  # A tiled MLP runs on this many parts of its tokens, one after another.
# Activations are offloaded in blocks. PyTorch's cache of pinned memory has only powers of two, and reuses all of these.
PINNED_BLOCK_BYTES = 2**26
ZERO_BUCKET = 100_000_000  # One of ZeRO's communication buckets holds this many elements.
ZERO_MAX_LIVE_PARAMS = 5 * ZERO_BUCKET  # ZeRO-3 keeps at most this many parameters gathered.
MOMENT_BLOCK = 256  # In 8-bit AdamW, this many moments share one fp32 scale.
BNB_MAX_ELEMENTS = 2**31 - 1  # The kernels of bitsandbytes count a tensor's elements in 32 bits.
PATCHES_PER_PASS = 8192  # A vision tower reads this many patches at once, or one larger image.
IMAGES_AHEAD = 16  # A rank prepares at most this many images before they are needed.
PATCHES_AHEAD = 2**17  # A rank prepares the pixels of about this many patches before they are needed.
EXPORT_SHARD_BYTES = 4_000_000_000
CHECKED_BYTES = 2_000_000_000  # An export's logits are checked with as many of its first layers as fit in this.
SNAPSHOT_RAM_SHARE = 0.75  # On a GPU machine, a checkpoint's snapshot may take this share of the free RAM.

# vLLM takes this share of a GPU's memory, of which its runtime and the activations need this much.
VLLM_GPU_SHARE, VLLM_RESERVED_BYTES = 0.9, 3 * 2**30
# A machine for a model with recurrent layers has room for the state of at least this many conversations.
LEAST_CONVERSATIONS = 16

# A rank samples this many answers at once for each sequence of its micro-batch. Their cache then takes about as much
# memory as training's activations, and the remedy for an overflow is the same for both.
_SAMPLED_PER_SEQUENCE, _MOST_SAMPLED = 8, 256


def sampled_at_once(micro_batch_size: int, answers: int) -> int:
    """Returns how many of its `answers` in a step a rank samples together."""
    return min(_SAMPLED_PER_SEQUENCE * micro_batch_size, _MOST_SAMPLED, answers)


def vllm_sampler_bytes(params: int, cache_bytes: float) -> float:
    """Returns the GPU memory that vLLM holds beside the trainer, for as long as the run lasts."""
    return 2 * params + cache_bytes + VLLM_RESERVED_BYTES
