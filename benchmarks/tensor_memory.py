"""Counts the memory of live tensors on a CPU as a GPU would hold them, and can leave out the tensors' data.

A fake tensor here is a real one whose memory is never written, so the system never backs it with RAM. Unlike PyTorch's
`FakeTensor`, it works inside DeepSpeed and bitsandbytes.
"""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

aten = torch.ops.aten
_MATRIX_PRODUCTS = (
    "aten::mm",
    "aten::addmm",
    "aten::bmm",
    "aten::baddbmm",
    "aten::_grouped_mm",
    "bitsandbytes::gemm_4bit",
)
_FLASH, _FLASH_BACKWARD = "torch_attn::_varlen_attn", "torch_attn::_varlen_attn_backward"
_LARGEST_REAL = 2**16  # With fake tensors, only integers and tensors of up to this many elements have data.


class LiveBytes(TorchDispatchMode):
    """Counts each storage from the first operation that touches it until it is freed.

    `skip_products` leaves out the arithmetic of matrix products, which in 16 bits takes a CPU minutes. FlashAttention
    is always left out, since a CPU lacks it. Neither changes the memory.
    """

    def __init__(self, *, fake: bool = False, skip_products: bool = False) -> None:
        super().__init__()
        self.now = self.peak = self.on_host = self.host_peak = 0
        self._fake, self._skipped = fake, {_FLASH, _FLASH_BACKWARD, *_MATRIX_PRODUCTS * skip_products}
        self._sizes: dict[int, int] = {}
        self._host_sizes: dict[int, int] = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func._schema.name
        if self._fake and func.namespace == "c10d":  # The stand-in process group would copy the data.
            result = func(*tree_map_only(torch.Tensor, lambda tensor: tensor.new_empty(0), args), **kwargs)
        elif name in self._skipped or (self._fake and _touches_fake_data(func, args, kwargs)):
            result = _without_arithmetic(func, args, kwargs, self._fake)
        else:
            result = func(*args, **kwargs)
            # A small tensor may be computed from unwritten memory, and a NaN would make the trainer skip its update.
            for tensor in _tensors(result) if self._fake and not func.is_view else ():
                if tensor.dtype in (torch.float32, torch.float64, torch.bfloat16) and not _is_fake(tensor):
                    tensor.data.nan_to_num_(0, 0, 0)
        for tensor in _tensors((args, result)):
            if not tensor.is_meta and id(tensor.untyped_storage()) not in self._host_sizes:
                self._count(tensor.untyped_storage())
        self.note_peak(name, _flash_workspace(*args[1:3]) if name == _FLASH_BACKWARD else 0)
        return result

    def note_peak(self, operation: str, workspace: int) -> None:
        self.peak = max(self.peak, self.now + workspace)

    def host_block(self, part: torch.Tensor) -> torch.Tensor:
        """Stands in for the trainer's allocation of pinned memory, which is counted apart."""
        with torch.utils._python_dispatch._disable_current_modes():
            storage = (block := torch.empty(len(part), dtype=part.dtype)).untyped_storage()
        self._host_sizes[id(storage)] = storage.nbytes()
        self.on_host += storage.nbytes()
        self.host_peak = max(self.host_peak, self.on_host)
        weakref.finalize(storage, self._forget, id(storage))
        return block

    def _count(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self._sizes:
            weakref.finalize(storage, self._forget, id(storage))
        self.now += storage.nbytes() - self._sizes.get(id(storage), 0)
        self._sizes[id(storage)] = storage.nbytes()

    def _forget(self, key: int) -> None:
        self.now -= self._sizes.pop(key, 0)
        self.on_host -= self._host_sizes.pop(key, 0)


def _flash_workspace(query: torch.Tensor, key: torch.Tensor) -> int:
    """Returns what FlashAttention-2 allocates inside its backward kernel, as its source says.

    That is the queries' gradient in fp32 and, where heads share keys, the keys' and values' gradients for each head.
    """
    return 4 * query.numel() + 2 * query.nbytes * (query.shape != key.shape)


def _tensors(values) -> list[torch.Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def _is_fake(tensor: torch.Tensor) -> bool:
    return tensor.numel() > _LARGEST_REAL and (tensor.is_floating_point() or tensor.dtype == torch.uint8)


def _touches_fake_data(func, args, kwargs) -> bool:
    tensors = _tensors((args, kwargs))
    if func.is_view or func is aten._unsafe_view.default or torch.Tag.inplace_view in func.tags:
        return False
    if any(tensor.is_meta for tensor in tensors) or kwargs.get("device") == torch.device("meta"):
        return False
    if any(map(_is_fake, tensors)) or any(t.numel() > 2**8 * _LARGEST_REAL for t in tensors):
        return True
    if func.namespace != "aten" or {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
        return func is aten.index.Tensor
    return not func._schema.is_mutable and any(map(_is_fake, _tensors(_on_meta(func, args, kwargs))))


def _on_meta(func, args, kwargs):
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
    if any(argument.name == "device" for argument in func._schema.arguments):
        kwargs["device"] = "meta"
    return func(*args, **kwargs)


def _without_arithmetic(func, args, kwargs, fake: bool):
    """Returns results of the right shapes. Those that have data are zero."""
    if func._schema.is_mutable:
        changed = kwargs.get("out", args[0]) if func._schema.returns else None
        return changed if fake else changed.zero_()
    if func is aten._grouped_mm.default:  # Its shape function takes only bf16.
        left, right, *ends = _tensors((args, kwargs))
        groups = (len(ends[0]),) * (right.ndim == 2)
        return (left.new_empty if fake else left.new_zeros)(*groups, len(left), right.shape[-1])

    def allocate(shape):
        if not isinstance(shape, torch.Tensor):
            return shape
        tensor = torch.empty_strided(shape.shape, shape.stride(), dtype=shape.dtype)
        return tensor if fake and (_is_fake(tensor) or tensor.numel() > 2**8 * _LARGEST_REAL) else tensor.zero_()

    return tree_map(allocate, _on_meta(func, args, kwargs))
