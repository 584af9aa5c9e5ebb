"""A table of facts about GPUs, and the rules that match a GPU's name to a card in the table.

Peaks (dense, 16-bit, accumulating in fp32), memory and bandwidths follow NVIDIA's and AMD's data sheets; only
the large cards' peaks have been checked against a published table.
`attainable` is the share of the peak that the best large matrix product reaches. For the A100, H100, H200
and MI300X it is from the table of maximum achievable FLOPS in Stas Bekman's "Machine Learning Engineering".
For the rest it is our estimate from the card's power limit and from published training runs.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

CUDA_13_DRIVER = 580  # NVIDIA's drivers from this one on run CUDA 13.
_PCIE3, _PCIE4, _PCIE5 = 12.0, 25.0, 50.0  # These are GB/s in each direction, as measured over 16 lanes.


@dataclass(frozen=True, eq=False)
class Gpu:
    model: str
    form: str  # This is SXM, PCIe or NVL, or empty if the model comes in only one form.
    sold_gb: int
    memory_gib: float  # This is what the driver reports, with ECC on where that is the default.
    peak_tflops: float
    attainable: float
    memory_gb_s: float
    pcie_gb_s: float
    link_gb_s: float = 0.0  # This is the bandwidth of NVLink or Infinity Fabric in each direction.
    bf16: bool = True
    fp8: bool = False  # The trainer uses fp8 only on Hopper and later data-centre cards.

    @property
    def amd(self) -> bool:
        return self.model.startswith("MI")

    @property
    def name(self) -> str:
        sizes = {gpu.sold_gb for gpu in GPUS if (gpu.model, gpu.form) == (self.model, self.form)}
        return "-".join(filter(None, (self.model, f"{self.sold_gb}GB" if len(sizes) > 1 else "", self.form)))


# A model's bare name, such as `A100`, means its first entry here, as in SkyPilot's catalog.
GPUS = (
    Gpu("T4", "", 16, 14.7, 65, 0.45, 320, _PCIE3, bf16=False),
    Gpu("V100", "", 16, 15.8, 125, 0.75, 900, _PCIE3, bf16=False),
    Gpu("V100", "", 32, 31.7, 125, 0.75, 900, _PCIE3, bf16=False),
    Gpu("RTX3090", "", 24, 23.6, 71, 0.98, 936, _PCIE4),
    Gpu("RTX4090", "", 24, 23.6, 165, 0.98, 1008, _PCIE4),
    Gpu("RTX5090", "", 32, 31.4, 210, 0.98, 1792, _PCIE5),
    Gpu("RTXA4000", "", 16, 15.7, 77, 0.8, 448, _PCIE4),
    Gpu("RTXA5000", "", 24, 23.6, 111, 0.8, 768, _PCIE4),
    Gpu("RTXA6000", "", 48, 47.4, 155, 0.8, 768, _PCIE4),
    Gpu("A10", "", 24, 22.1, 125, 0.62, 600, _PCIE4),
    Gpu("A10G", "", 24, 22.1, 70, 0.95, 600, _PCIE4),
    Gpu("A40", "", 48, 44.4, 150, 0.8, 696, _PCIE4),
    Gpu("L4", "", 24, 22.0, 121, 0.52, 300, _PCIE4),
    Gpu("L40", "", 48, 44.4, 181, 0.8, 864, _PCIE4),
    Gpu("L40S", "", 48, 44.4, 362, 0.62, 864, _PCIE4),
    Gpu("RTX6000-Ada", "", 48, 47.4, 364, 0.52, 960, _PCIE4),
    Gpu("RTXPRO6000", "", 96, 95.0, 504, 0.75, 1597, _PCIE5),
    Gpu("A100", "SXM", 40, 39.4, 312, 0.87, 1555, _PCIE4, 300),
    Gpu("A100", "PCIe", 40, 39.4, 312, 0.81, 1555, _PCIE4),
    Gpu("A100", "SXM", 80, 79.2, 312, 0.87, 2039, _PCIE4, 300),
    Gpu("A100", "PCIe", 80, 79.2, 312, 0.81, 1935, _PCIE4),
    Gpu("H100", "SXM", 80, 79.2, 989, 0.80, 3350, _PCIE5, 450, fp8=True),
    Gpu("H100", "PCIe", 80, 79.2, 756, 0.66, 2000, _PCIE5, fp8=True),
    Gpu("H100", "NVL", 94, 93.1, 835, 0.66, 3900, _PCIE5, fp8=True),
    Gpu("H200", "SXM", 141, 139.8, 989, 0.80, 4800, _PCIE5, 450, fp8=True),
    Gpu("H200", "NVL", 141, 139.8, 835, 0.76, 4800, _PCIE5, fp8=True),
    Gpu("B200", "SXM", 180, 178.4, 2250, 0.77, 7700, _PCIE5, 900, fp8=True),
    Gpu("MI300X", "", 192, 191.9, 1307, 0.51, 5300, _PCIE5, 448),
)
_SYNONYMS = {
    "A4000": "RTXA4000",
    "A5000": "RTXA5000",
    "A6000": "RTXA6000",
    "3090": "RTX3090",
    "4090": "RTX4090",
    "5090": "RTX5090",
    "6000ADA": "RTX6000-Ada",
    "RTX6000ADA": "RTX6000-Ada",
    "H100MEGA": "H100",
}
_IGNORED_WORDS = re.compile(
    r"NVIDIA|TESLA|GEFORCE|AMD|INSTINCT|GENERATION|HBM\dE?|OAM|BLACKWELL|WORKSTATION|SERVER|EDITION|MAX-Q"
)
_SIZE = re.compile(r"(?<![A-Z0-9])(\d{2,4})\s?GI?B?(?![A-Z0-9])")
FORM_WORD = re.compile(r"(SXM|NVLINK|PCIE|NVL)\d?")
FORMS = {"SXM": "SXM", "NVLINK": "SXM", "PCIE": "PCIe", "NVL": "NVL"}


@dataclass(frozen=True)
class _ParsedName:
    model: str
    sold_gb: int | None
    form: str | None


@lru_cache(maxsize=4096)
def parse_name(name: str) -> _ParsedName:
    """Splits a GPU's name into its model, memory size and form.

    `A100-80GB-640GB` is an 80 GB card, since a second size is the whole machine's.
    """
    text = _IGNORED_WORDS.sub("", name.upper())
    size, form = _SIZE.search(text), FORM_WORD.search(text)
    model = re.sub(r"[^A-Z0-9]", "", FORM_WORD.sub("", _SIZE.sub("", text)))
    return _ParsedName(_SYNONYMS.get(model, model), int(size[1]) if size else None, FORMS[form[1]] if form else None)


def look_up_gpu(name: _ParsedName, form: str | None) -> Gpu | None:
    """Returns the card of this model and size, in `form` if the table has that, or None for an unknown card."""
    cards = [gpu for gpu in GPUS if gpu.model == name.model and name.sold_gb in (None, gpu.sold_gb)]
    return next((gpu for gpu in cards if gpu.form == form), cards[0] if cards else None)


def find_gpu(name: str) -> Gpu | None:
    return look_up_gpu(parse_name(name), parse_name(name).form)


def is_requested(wanted: str, listed: str, gpu: Gpu | None) -> bool:
    """Returns whether the GPU that a provider lists is one that the user asked for. `gpu` is the listed card, if known.

    `H100` asks for any H100, and `H100-SXM` for that form only. `A100` means the 40 GB card.
    """
    name = parse_name(wanted)
    asked = look_up_gpu(name, name.form)
    if asked is None or gpu is None:
        return name == parse_name(listed)
    same_size = gpu.sold_gb == asked.sold_gb or (name.sold_gb is None and gpu.form == "NVL")
    return gpu.model == asked.model and same_size and (name.form in (None, gpu.form) or not gpu.form)


def wrong_gpus(ordered: str, count: int, seen: Sequence[str]) -> str | None:
    """Returns a message if the GPUs that a driver or a provider reports are not those ordered, and otherwise None.

    A name that cannot be judged is accepted.
    """
    if count and (len(seen) < count or any(_is_another_card(ordered, name) for name in seen)):
        return f"The machine should have {count}x {ordered}, but it has {len(seen)}x {' and '.join(sorted(set(seen)))}."
    return None


def _is_another_card(ordered: str, seen: str) -> bool:
    wanted, actual = parse_name(ordered), parse_name(seen)
    if find_gpu(ordered) is None:
        return False
    # The table lacks this card, as it does a virtual one such as A10-24Q.
    if all(gpu.model != actual.model for gpu in GPUS):
        return not all(
            part in actual.model
            for part in re.findall(r"[A-Z]?\d+", wanted.model.removeprefix("RTX").removeprefix("PRO"))
        )
    smaller = bool(wanted.sold_gb and actual.sold_gb and actual.sold_gb < wanted.sold_gb)
    return actual.model != wanted.model or smaller or (wanted.form, actual.form) == ("SXM", "PCIe")
