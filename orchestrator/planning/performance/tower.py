"""Estimates the memory and the time of a vision tower. benchmarks/images.py measures the memory against the trainer."""

from dataclasses import dataclass

from orchestrator.models.footprint import IMAGES_AHEAD, PATCHES_AHEAD, PATCHES_PER_PASS
from orchestrator.models.tower import Tower
from orchestrator.planning.performance.workload import ImageWork, Workload
from orchestrator.runs.parallel_layout import ParallelLayout
from orchestrator.runs.records.offers import ExecutionConfig

_PIXEL_BYTES = 4  # Processors give their pixels in fp32.


@dataclass(frozen=True)
class TowerMemory:
    """The bytes that a tower holds on one GPU, for a micro-batch that is as full of images as the data allows."""

    work: Workload
    images: ImageWork
    execution: ExecutionConfig
    value_bytes: int
    residual_bytes: int

    @property
    def _tower(self) -> Tower:
        return self.images.tower

    @property
    def _patches(self) -> float:
        return (self.execution.micro_batch_size or 1) * self.images.counts.most_patches_in_sequence

    @property
    def _pass_patches(self) -> float:
        largest = self.images.counts.most_patches
        if self._tower.family.keeps_outputs:
            return largest
        # Images of one size leave a gap. Smaller ones may fill it.
        is_uniform = self.images.counts.patches == self.images.counts.shown * largest
        most = PATCHES_PER_PASS // largest * largest if is_uniform else PATCHES_PER_PASS
        return min(self._patches, max(largest, most))

    def weight_change(self, layout: ParallelLayout) -> float:
        """Returns what a frozen tower adds to the weights. It is held whole, in place of the model's own towers."""
        if self.images.learns:
            return 0
        shards = layout.shard_count if layout.shards_parameters else 1
        own = self.residual_bytes * self.work.model.tower_params / shards
        return self.value_bytes * self._tower.params - own

    @property
    def kept(self) -> float:
        """What is held while the text model runs."""
        tower, counts = self._tower, self.images.counts
        tokens = self._patches * counts.features / max(1, counts.patches)
        features = self.value_bytes * tokens * self.work.model.hidden * tower.outputs
        if not self.images.learns:
            return features * (tower.outputs > 1)
        recomputes = self.execution.activation_checkpointing
        per_layer = self.residual_bytes * tower.width if recomputes else self._kept_per_patch
        outside = self.value_bytes * (tower.patch_values * (not self.work.training.adapter) + 4 * tower.width)
        copies: float = 1 if recomputes else tower.layers
        if tower.family.shares_mask:  # Only autocast copies it.
            copies = self.residual_bytes / self.value_bytes + copies * (self.residual_bytes > self.value_bytes)
        masks = self._mask_bytes * copies * self._patches / self._pass_patches
        return features + self._patches * (tower.layers * per_layer + outside) + masks

    @property
    def kept_by_pass(self) -> float:
        """What the backward pass of one group of images frees, by when all the tower's gradients exist."""
        one_layer = self._kept_per_patch * (not self.execution.activation_checkpointing)
        return self._pass_patches * (self.kept / self._patches - one_layer)

    @property
    def working(self) -> float:
        """The most that is held while the tower itself runs, forwards or backwards."""
        tower, family, value_bytes = self._tower, self._tower.family, self.value_bytes
        in_mlp = value_bytes * (4 * tower.width + (2 + family.gated) * tower.ffn) * bool(tower.layers)
        in_rotary = (2 * value_bytes + 36) * tower.width * family.fp32_rotary
        outputs = value_bytes * tower.width * (1 + tower.layers * family.keeps_outputs)
        per_patch = 2 * _PIXEL_BYTES * tower.patch_values + max(in_mlp, in_rotary) + outputs
        forward = self._pass_patches * per_patch + self._mask_bytes
        if not self.images.learns:
            return forward
        recomputed = self._kept_per_patch * self.execution.activation_checkpointing
        mlp_gradients = value_bytes * (tower.ffn + (tower.ffn + 2 * tower.width) * family.gated)
        rotary_gradients = (16 + 2 * value_bytes) * tower.width * family.fp32_rotary
        return max(forward, self.kept + self._pass_patches * (recomputed + max(mlp_gradients, rotary_gradients)))

    @property
    def cast_bytes(self) -> float:
        """Autocast's 16-bit copies of a tower whose fp32 weights learn."""
        is_cast = self.images.learns and self.residual_bytes > self.value_bytes
        tower = self._tower  # Layers that are recomputed are cast one at a time.
        unused = tower.layer_params * max(0, tower.layers - 1) * self.execution.activation_checkpointing
        return self.value_bytes * (tower.params - unused) * is_cast

    @property
    def _kept_per_patch(self) -> float:
        """What one layer keeps of each patch for the backward pass."""
        tower, family, trains_all = self._tower, self._tower.family, not self.work.training.adapter
        norms = family.rms_norms * (4 + self.residual_bytes * trains_all) or 2 * self.residual_bytes
        # Each linear module keeps its input, and under autocast each of the attention's makes a copy of its own.
        copies = self.residual_bytes > self.value_bytes
        inputs = 2 + copies * (2 * (not family.fused_qkv) + family.gated)
        attention = 4 + 2 * family.fused_qkv
        mlp = (2 + 2 * family.gated) * tower.ffn
        return norms * tower.width + self.value_bytes * ((inputs + attention) * tower.width + mlp)

    @property
    def _mask_bytes(self) -> float:
        return self.value_bytes * self._pass_patches * self.images.counts.most_patches * self._tower.family.has_mask


def host_pixel_bytes(work: Workload) -> float:
    """Returns the host RAM in which one rank prepares the images of this step and of the next."""
    if not (images := work.images):
        return 0
    # The processor works on a copy in fp64.
    return 4 * _PIXEL_BYTES * images.tower.patch_values * min(PATCHES_AHEAD, IMAGES_AHEAD * images.counts.most_patches)


def tower_flops(work: Workload, execution: ExecutionConfig) -> tuple[float, float]:
    """Returns the FLOPs of the tower's matrix products and of its attention, for an average sequence."""
    if not (images := work.images):
        return 0, 0
    tower, counts, recomputes = images.tower, images.counts, execution.activation_checkpointing
    in_layers = tower.layers * tower.layer_params
    products = (2 if work.training.adapter else 3) + recomputes if images.learns else 1
    matrices = 2 * (in_layers * counts.patches + max(0, tower.params - in_layers) * counts.features) * products
    attention = 4 * tower.width * tower.layers * counts.attended * (3.5 + recomputes if images.learns else 1)
    return matrices * images.share, attention * images.share


def tower_accesses(work: Workload, execution: ExecutionConfig) -> float:
    """Returns how many of the tower's activations an average sequence has, counted once for each pass over them."""
    if not (images := work.images):
        return 0
    tower, passes = images.tower, 3 + execution.activation_checkpointing if images.learns else 1
    return passes * images.counts.patches * images.share * tower.layers * (6 * tower.width + tower.ffn / 2)


def tower_passes(work: Workload, execution: ExecutionConfig) -> float:
    """Returns how many passes through one of the tower's layers an average micro-batch has."""
    if not (images := work.images):
        return 0
    counts, sequences = images.counts, (execution.micro_batch_size or 1) * images.share
    groups = counts.shown if images.tower.family.keeps_outputs else min(counts.shown, counts.patches / PATCHES_PER_PASS)
    directions = 2 + execution.activation_checkpointing if images.learns else 1
    return max(1.0, groups * sequences) * directions * images.tower.layers
