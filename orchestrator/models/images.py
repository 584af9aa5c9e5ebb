"""What a model's processor makes of an image: the size that it scales it to, and the tokens that stand for it.

The laptop has no transformers, so these rules are worked out here from the processor's own settings. The tests hold
each layout to its processor in transformers, and a worker takes the pixels from that processor.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from orchestrator.messages.errors import InputError
from orchestrator.models.builtin import builtin_config
from orchestrator.models.config import Settings, can_pack, read_config, read_settings
from orchestrator.models.support import is_multimodal, support_of
from orchestrator.runs.records.training_inputs import ImageProcessor

IMAGE_PROCESSOR_FILE, PROCESSOR_FILE = "preprocessor_config.json", "processor_config.json"
_LANCZOS, _BILINEAR, _BICUBIC = 1, 2, 3  # Pillow's filters have these numbers in a processor's settings.
_MOST_TOKENS = 1_000_000


class Size(NamedTuple):
    width: int
    height: int


class Cost(NamedTuple):
    """What one image costs the model."""

    features: int  # The tower's output fills this many of the image's tokens.
    patches: int  # The tower reads this many patches.
    tiles: int = 1  # The patches form this many equal groups, and attend only within their group.


class UnfitImage(ValueError):
    """An image cannot be found, read or given to the model. The message completes a sentence about the image."""


class ImageLayout(ABC):
    """The rules of one kind of processor."""

    pillow_class: str  # This names transformers' image processor that needs only Pillow, as `module:Class`.
    default_filter = _BICUBIC
    tower_inputs: tuple[str, ...] = ("pixel_values",)  # The model takes these outputs of the image processor.
    token_types: str | None = None  # The model takes a mask of the images' tokens under this name.
    joins_along: int | None = 0  # The inputs of several images are joined along this dimension, if they can be.

    def __init__(self, processor: ImageProcessor) -> None:
        self.settings, self.options, self._patch = processor.settings, processor.options, processor.patch_size

    @property
    def filter(self) -> int:
        return int(self.settings.get("resample", self.default_filter))

    @property
    def pillow_settings(self) -> Settings:
        """The settings from which `pillow_class` computes what the whole processor would."""
        return self.settings

    @property
    def default_max_pixels(self) -> int | None:
        """The limit where the recipe sets none. Without one, the processor's own size holds."""
        return None

    def stored_size(self, size: Size) -> Size:
        """Returns the least size at which an image still gives the processor's own pixels."""
        scaled = self.scaled(size)
        return scaled if math.prod(scaled) < math.prod(size) and self.scaled(scaled) == scaled else size

    @abstractmethod
    def limited(self, max_pixels: int) -> Settings:
        """Returns the settings that make the processor keep to about this many pixels, as far as it can."""

    @abstractmethod
    def scaled(self, size: Size) -> Size:
        """Returns the size that the processor first scales an image to."""

    @abstractmethod
    def cost(self, size: Size) -> Cost: ...

    @abstractmethod
    def placeholder(self, tokens: Mapping[str, str]) -> str:
        """Returns what the chat template writes for an image. `tokens` are the tokenizer's special tokens by role."""

    @abstractmethod
    def text(self, size: Size, tokens: Mapping[str, str]) -> str:
        """Returns the text that replaces the placeholder."""


class _Qwen(ImageLayout):
    """An image keeps its size, in whole tokens, between a least and a greatest number of pixels."""

    pillow_class = "transformers.models.qwen2_vl.image_processing_pil_qwen2_vl:Qwen2VLImageProcessorPil"
    tower_inputs = ("pixel_values", "image_grid_thw")
    token_types = "mm_token_type_ids"

    @property
    def _side(self) -> int:
        return int(self.settings.get("patch_size", 14) * self.settings.get("merge_size", 2))

    @property
    def _pixel_range(self) -> tuple[int, int]:
        size = self.settings.get("size") or {}
        return (
            self.settings.get("min_pixels") or size.get("shortest_edge") or 56 * 56,
            self.settings.get("max_pixels") or size.get("longest_edge") or 28 * 28 * 1280,
        )

    @property
    def default_max_pixels(self) -> int | None:
        # The published limits allow 16,384 tokens for one photograph. Any lower one was chosen on purpose.
        return 1024 * 1024 if self._pixel_range[1] > 12_000_000 else None

    def limited(self, max_pixels: int) -> Settings:
        least, most = (min(pixels, max(max_pixels, self._side**2)) for pixels in self._pixel_range)
        older_keys = {"min_pixels": least, "max_pixels": most}
        changes = {key: pixels for key, pixels in older_keys.items() if self.settings.get(key)}
        return self.settings | changes | {"size": {"shortest_edge": least, "longest_edge": most}}

    def scaled(self, size: Size) -> Size:
        if max(size) / min(size) > 200:
            raise UnfitImage("is over 200 times as long as it is wide, which the model's processor refuses")
        side, (least, most), pixels = self._side, self._pixel_range, math.prod(size)
        nearest = Size(*(round(length / side) * side for length in size))
        if math.prod(nearest) > most:
            return Size(*(max(1, math.floor(length / math.sqrt(pixels / most) / side)) * side for length in size))
        if math.prod(nearest) < least:
            return Size(*(math.ceil(length * math.sqrt(least / pixels) / side) * side for length in size))
        return nearest

    def cost(self, size: Size) -> Cost:
        features = math.prod(self.scaled(size)) // self._side**2
        return Cost(features, features * self.settings.get("merge_size", 2) ** 2)

    def placeholder(self, tokens: Mapping[str, str]) -> str:
        return tokens.get("image_token", "<|image_pad|>")

    def text(self, size: Size, tokens: Mapping[str, str]) -> str:
        return self.placeholder(tokens) * self.cost(size).features


class _Gemma3(ImageLayout):
    """Every image becomes one square, and a fixed number of tokens."""

    pillow_class = "transformers.models.gemma3.image_processing_pil_gemma3:Gemma3ImageProcessorPil"
    default_filter = _BILINEAR
    token_types = "token_type_ids"

    @property
    def pillow_settings(self) -> Settings:
        return self.settings | {"do_pan_and_scan": False}

    def limited(self, max_pixels: int) -> Settings:
        return self.settings

    def scaled(self, size: Size) -> Size:
        return Size(self.settings["size"]["width"], self.settings["size"]["height"])

    def cost(self, size: Size) -> Cost:
        patches = math.prod(length // self._patch for length in self.scaled(size))
        return Cost(self.options.get("image_seq_length", 256), patches)

    def placeholder(self, tokens: Mapping[str, str]) -> str:
        return tokens["boi_token"]

    def text(self, size: Size, tokens: Mapping[str, str]) -> str:
        return f"\n\n{tokens['boi_token']}{tokens['image_token'] * self.cost(size).features}{tokens['eoi_token']}\n\n"


class _Gemma4(ImageLayout):
    """Every image is scaled to fill a budget of tokens, and keeps its shape."""

    pillow_class = "transformers.models.gemma4.image_processing_pil_gemma4:Gemma4ImageProcessorPil"
    tower_inputs = ("pixel_values", "image_position_ids")
    token_types = "mm_token_type_ids"
    _BUDGETS = (70, 140, 280, 560, 1120)

    @property
    def _side(self) -> int:
        return int(self.settings.get("patch_size", 16) * self.settings.get("pooling_kernel_size", 3))

    @property
    def _budget(self) -> int:
        return int(self.settings.get("max_soft_tokens", 280))

    def limited(self, max_pixels: int) -> Settings:
        fitting = max((budget for budget in self._BUDGETS if budget * self._side**2 <= max_pixels), default=70)
        return self.settings | {"max_soft_tokens": min(fitting, self._budget)}

    def scaled(self, size: Size) -> Size:
        factor = math.sqrt(self._budget * self._side**2 / math.prod(size))
        counts = [math.floor(factor * length / self._side) for length in size]
        if not min(counts):
            counts = [min(max(size) // min(size), self._budget) if count else 1 for count in counts]
        return Size(*(count * self._side for count in counts))

    def cost(self, size: Size) -> Cost:
        # The tower also reads the padding that fills the budget.
        patches = self._budget * self.pillow_settings.get("pooling_kernel_size", 3) ** 2
        return Cost(math.prod(self.scaled(size)) // self._side**2, patches)

    def placeholder(self, tokens: Mapping[str, str]) -> str:
        return tokens["image_token"]

    def text(self, size: Size, tokens: Mapping[str, str]) -> str:
        return f"{tokens['boi_token']}{tokens['image_token'] * self.cost(size).features}{tokens['eoi_token']}"


class _Gemma4Unified(_Gemma4):
    """Its own processor needs torchvision. It gives what Gemma 4's does with one patch for each token."""

    @property
    def pillow_settings(self) -> Settings:
        return self.settings | {"patch_size": self._side, "pooling_kernel_size": 1}


class _Pixtral(ImageLayout):
    """An image keeps its size up to a longest side, and each of its rows of tokens ends with a break."""

    pillow_class = "transformers.models.pixtral.image_processing_pil_pixtral:PixtralImageProcessorPil"
    tower_inputs = ("pixel_values", "image_sizes")
    joins_along = None  # The tower would attend over all the images together, under one large mask.

    @property
    def _side(self) -> int:
        return int(self.options.get("patch_size", 16) * self.options.get("spatial_merge_size", 1))

    @property
    def _longest(self) -> int:
        return int(self.settings["size"]["longest_edge"])

    @property
    def pillow_settings(self) -> Settings:
        return self.settings | {"patch_size": {"height": self._side, "width": self._side}}

    def limited(self, max_pixels: int) -> Settings:
        longest = max(1, math.isqrt(max_pixels) // self._side) * self._side
        return self.settings | {"size": {"longest_edge": min(longest, self._longest)}}

    def scaled(self, size: Size) -> Size:
        ratio = max(1.0, max(size) / self._longest)
        if not min(lengths := [math.floor(length / ratio) for length in size]):
            raise UnfitImage("is so thin that the model's processor would leave nothing of it")
        return Size(*(math.ceil(length / self._side) * self._side for length in lengths))

    def cost(self, size: Size) -> Cost:
        features = math.prod(self.scaled(size)) // self._side**2
        return Cost(features, features * self.options.get("spatial_merge_size", 1) ** 2)

    def placeholder(self, tokens: Mapping[str, str]) -> str:
        return str(self.options.get("image_token", "[IMG]"))

    def text(self, size: Size, tokens: Mapping[str, str]) -> str:
        columns, rows = (length // self._side for length in self.scaled(size))
        row_break = str(self.options.get("image_break_token", "[IMG_BREAK]"))
        end = str(self.options.get("image_end_token", "[IMG_END]"))
        return row_break.join([self.placeholder(tokens) * columns] * rows) + end


class _Idefics3(ImageLayout):
    """Every image is scaled to one longest side and cut into tiles, which a small copy of the whole follows."""

    pillow_class = "transformers.models.idefics3.image_processing_pil_idefics3:Idefics3ImageProcessorPil"
    default_filter = _LANCZOS
    tower_inputs = ("pixel_values", "pixel_attention_mask")
    joins_along = 1
    _AROUND = "<fake_token_around_image>"

    @property
    def _tile(self) -> int:
        return int(self.settings["max_image_size"]["longest_edge"])

    @property
    def _longest(self) -> int:
        return int(self.settings["size"]["longest_edge"])

    def limited(self, max_pixels: int) -> Settings:
        # The margin lets a round million pixels stand for 1,024 by 1,024.
        longest = max(1, math.isqrt(max_pixels * 21 // 20) // self._tile) * self._tile
        return self.settings | {"size": {"longest_edge": min(longest, self._longest)}}

    def scaled(self, size: Size) -> Size:
        shorter = self._shorter_side(size, self._longest)
        return self._shaped_like(size, self._longest, max(1, shorter + shorter % 2))

    def cost(self, size: Size) -> Cost:
        tiles = 1 + math.prod(self._grid(size))
        patches = tiles * (self._tile // self._patch) ** 2
        return Cost(tiles * self.options.get("image_seq_len", 169), patches, tiles)

    def placeholder(self, tokens: Mapping[str, str]) -> str:
        return "<image>"

    def text(self, size: Size, tokens: Mapping[str, str]) -> str:
        (columns, rows), tile = self._grid(size), "<image>" * int(self.options.get("image_seq_len", 169))
        lines = (
            "".join(f"{self._AROUND}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns)) + "\n"
            for row in range(rows)
        )
        return "".join(lines) + "\n" * bool(rows) + f"{self._AROUND}<global-img>{tile}{self._AROUND}"

    def _grid(self, size: Size) -> Size:
        """Returns the columns and rows of tiles, which are none for an image that fits in one."""
        scaled = self.scaled(size)
        along = math.ceil(max(scaled) / self._tile)
        if along == 1 or not self.settings.get("do_image_splitting", True):
            return Size(0, 0)
        if not (across := math.ceil(self._shorter_side(scaled, along * self._tile) / self._tile)):
            raise UnfitImage("is so thin that the model's processor would leave nothing of it")
        return self._shaped_like(scaled, along, across)

    @staticmethod
    def _shorter_side(size: Size, longer: int) -> int:
        ratio = size.width / size.height
        return int(longer / ratio if size.width >= size.height else longer * ratio)

    @staticmethod
    def _shaped_like(size: Size, longer: int, shorter: int) -> Size:
        return Size(longer, shorter) if size.width >= size.height else Size(shorter, longer)


class _SmolVlm(_Idefics3):
    pillow_class = "transformers.models.smolvlm.image_processing_pil_smolvlm:SmolVLMImageProcessorPil"


# A model type can train on images once it is here and passes the conformance test's stage for them.
LAYOUTS: dict[str, type[ImageLayout]] = {
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _Qwen),
    "gemma3": _Gemma3,
    "gemma4": _Gemma4,
    "gemma4_unified": _Gemma4Unified,
    "mistral3": _Pixtral,
    "idefics3": _Idefics3,
    "smolvlm": _SmolVlm,
}


def layout_of(processor: ImageProcessor) -> ImageLayout:
    return LAYOUTS[processor.model_type](processor)


def reads_images(config: Mapping[str, Any]) -> bool:
    """Returns whether orch can train this model on images."""
    is_tested = config.get("model_type") in LAYOUTS and "images" not in support_of(config).fails
    return is_tested and is_multimodal(config) and bool(config.get("vision_config")) and can_pack(config)


def read_image_processor(
    model: str, revision: str | None, max_pixels: int | None = None, adapter: str | None = None
) -> ImageProcessor:
    """Returns the model's processor, under the limit on pixels. Raises InputError if orch cannot give it images.

    An `adapter` folder that has a processor was trained with that one.
    """
    config = builtin_config(model)
    config = config if config and not config.get("vision_config") else read_config(model, revision)
    kind = str(config.get("model_type"))
    if not (is_multimodal(config) and config.get("vision_config")):
        raise InputError(f"{model} reads only text")
    if not reads_images(config):
        raise InputError(f"orch cannot give images to {model}, which is a {kind:.40}. It can to {', '.join(LAYOUTS)}")
    if adapter and read_settings(adapter, None, IMAGE_PROCESSOR_FILE):
        model, revision = adapter, None
    options = read_settings(model, revision, PROCESSOR_FILE) or {}
    if not (settings := options.get("image_processor") or read_settings(model, revision, IMAGE_PROCESSOR_FILE)):
        raise InputError(
            f"{model} has no {IMAGE_PROCESSOR_FILE}, which says how it reads images. Copy it from its base"
        )
    options = {key: value for key, value in options.items() if not isinstance(value, dict) and key != "chat_template"}
    try:
        image_token = config.get("image_token_id", config.get("image_token_index"))
        defaults = support_of(config).tower
        processor = ImageProcessor(
            model_type=kind,
            settings=settings,
            options=options,
            patch_size={**defaults, **config["vision_config"]}["patch_size"],
            image_token=defaults["image_token_id"] if image_token is None else image_token,
        )
        if max_pixels := max_pixels or layout_of(processor).default_max_pixels:
            processor = processor.replace(settings=layout_of(processor).limited(max_pixels), max_pixels=max_pixels)
        features = layout_of(processor).cost(Size(10_000, 10_000)).features
        if not 0 < features <= _MOST_TOKENS or not settings.get("do_resize", True):
            raise ValueError("it does not scale images to a size that a model could read")
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"the settings of the image processor of {model} cannot be used: {error!r:.200}") from error
    return processor


def processor_files(files: Mapping[str, Settings], processor: ImageProcessor) -> dict[str, Settings]:
    """Returns a model's processor files, by name, with the image processor as the run used it."""
    whole = files.get(PROCESSOR_FILE) or processor.options
    nested = {"image_processor": processor.settings} if "image_processor" in whole else {}
    return {**files, IMAGE_PROCESSOR_FILE: processor.settings, **({PROCESSOR_FILE: whole | nested} if whole else {})}
