"""The dimensions of a model's vision tower, in the form that the planner needs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from orchestrator.models.dimensions import Dimensions
from orchestrator.models.support import support_of

# support.json has each model type's defaults for these settings of its tower.
TOWER_KEYS = (
    *("hidden_size", "embed_dim", "intermediate_size", "mlp_ratio", "num_hidden_layers", "depth", "patch_size"),
    *("num_attention_heads", "num_heads", "deepstack_visual_indexes"),
)


class TowerFamily(NamedTuple):
    """How a tower builds a layer, which no config says."""

    gated: bool = False
    fused_qkv: bool = False
    rms_norms: int = 0  # A layer has this many RMS norms, counting one for each of its heads' norms.
    fp32_rotary: bool = False  # Queries and keys are rotated in fp32.
    keeps_outputs: bool = False  # Every layer's output is held until the last has run.
    has_mask: bool = False  # Attention gets a mask with a value for each pair of an image's patches.
    shares_mask: bool = False  # The mask has the model's precision, so the layers need no copies of it.
    frames: int = 1  # A patch holds its pixels this many times.


_QWEN = TowerFamily(fused_qkv=True, fp32_rotary=True, frames=2)
_FAMILIES = {
    **dict.fromkeys(("qwen2_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN),
    "qwen2_5_vl": _QWEN._replace(gated=True, rms_norms=2),
    "gemma4": TowerFamily(gated=True, rms_norms=7, has_mask=True),
    "mistral3": TowerFamily(gated=True, rms_norms=2, keeps_outputs=True, has_mask=True, shares_mask=True),
}


@dataclass(frozen=True)
class Tower:
    family: TowerFamily
    width: int
    ffn: int
    layers: int  # A model that only projects its patches has none.
    outputs: int  # The text model gets this many vectors for each of an image's tokens.
    patch_values: int
    params: int  # This includes the projector.

    @property
    def layer_params(self) -> int:
        return self.width * (4 * self.width + (2 + self.family.gated) * self.ffn)

    @property
    def adapted_width(self) -> int:
        """The inputs and outputs, added up, of all of a layer's linear modules."""
        return (6 if self.family.fused_qkv else 8) * self.width + (2 + self.family.gated) * (self.width + self.ffn)


def read_tower(config: Mapping[str, Any], source: str, params: int) -> Tower | None:
    """Returns the vision tower, if orch can run it. `params` is its size, as far as that is known."""
    if not ((defaults := support_of(config).tower) and isinstance(given := config.get("vision_config"), Mapping)):
        return None
    settings = {**defaults, **{key: value for key, value in given.items() if value is not None}}
    find, family = Dimensions(settings, source).find, _FAMILIES.get(config["model_type"], TowerFamily())
    layers = find("num_hidden_layers", "depth")
    width = find("embed_dim", "mm_embed_dim", "hidden_size")
    # Without layers, one patch is all the pixels of a token.
    side = find("patch_size") * (1 if layers else find("pooling_kernel_size") or 3)
    return Tower(
        family=family,
        width=width,
        ffn=find("intermediate_size") or int(width * settings.get("mlp_ratio", 4)),
        layers=layers,
        outputs=1 + len(settings.get("deepstack_visual_indexes") or ()),
        patch_values=3 * family.frames * side**2,
        params=params,
    )
