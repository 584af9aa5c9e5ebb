"""The sizes that the trainer works in. It uses them, and the planner counts them."""

LOGITS_PER_CHUNK = 2**26
SINK_WIDTH = 8  # What a head is widened by to carry its sink. Fused kernels want multiples of 8.
ZERO_BUCKET = 100_000_000  # Elements.
ZERO_LIVE = 5 * ZERO_BUCKET  # The most that ZeRO-3 keeps gathered.
MOMENT_BLOCK = 256  # The 8-bit moments that share one fp32 scale.
BNB_MOST_ELEMENTS = 2**31 - 1  # Of a tensor: bitsandbytes' kernels count them in 32 bits.
EXPORT_SHARD_BYTES = 4_000_000_000
CHECKED_BYTES = 2_000_000_000  # Of the layers whose logits an export is checked by.
SNAPSHOT_RAM_SHARE = 0.75  # Of the spare RAM beside a GPU.
