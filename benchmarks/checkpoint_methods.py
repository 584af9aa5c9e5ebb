"""Puts the ways to checkpoint that checkpoint.py compares behind one interface."""

import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from harness import BUCKET

Tensors = dict[str, torch.Tensor]


class Method:
    """Saves a set of tensors to the bucket, and restores them in place."""

    def __init__(self, run: str, tensors: Tensors) -> None:
        self.run, self.tensors = run, tensors
        self.upload: Future | None = None

    def prepare(self) -> None:
        """Does what a training loop does once before its first step."""

    def save(self, step: int) -> None:
        raise NotImplementedError

    def before_update(self) -> None:
        """Blocks until the optimizer may change the tensors. It is called before each optimizer step."""

    def durable(self) -> bool:
        return self.upload is None or self.upload.done()

    def wait(self) -> None:
        if self.upload:
            self.upload.result()

    def restore(self, step: int) -> None:
        raise NotImplementedError


class Orch(Method):
    """Uses orch's engine, with its hashes and compression. Each save lists the pieces anew, as the trainer does."""

    def __init__(self, run: str, tensors: Tensors) -> None:
        from orchestrator.storage.open import open_store
        from trainers.checkpoint.engine import Checkpointer

        super().__init__(run, tensors)
        self.engine = Checkpointer(open_store(f"s3://{BUCKET}"), run, "000001-bench", keep=2)

    def state(self):
        from trainers.checkpoint.state import Piece, State

        return State([Piece(name, tensor) for name, tensor in self.tensors.items()])

    def prepare(self) -> None:
        self.engine.warm(self.state())

    def save(self, step: int) -> None:
        self.engine.save(step, self.state())

    def before_update(self) -> None:
        self.engine.before_update()

    def durable(self) -> bool:
        return self.engine.wait(0)

    def wait(self) -> None:
        if not self.engine.wait():
            raise self.engine.error

    def restore(self, step: int) -> None:
        self.engine.prefetch()
        self.engine.restore(self.state())


class TorchSave(Method):
    """Saves with `torch.save` to a local file, which boto3 uploads in the background."""

    def __init__(self, run: str, tensors: Tensors) -> None:
        import boto3

        super().__init__(run, tensors)
        self.client, self.pool = boto3.client("s3"), ThreadPoolExecutor(1)
        self.folder = tempfile.TemporaryDirectory()
        self.file = str(Path(self.folder.name, "state.pt"))

    def save(self, step: int) -> None:
        torch.save(self.tensors, self.file)
        self.upload = self.pool.submit(self.client.upload_file, self.file, BUCKET, f"{self.run}/{step}.pt")

    def restore(self, step: int) -> None:
        self.client.download_file(BUCKET, f"{self.run}/{step}.pt", self.file)
        for name, tensor in torch.load(self.file, mmap=True).items():
            self.tensors[name].copy_(tensor)


class Dcp(Method):
    """Uses torch.distributed.checkpoint's `save`, with s3torchconnector."""

    def __init__(self, run: str, tensors: Tensors) -> None:
        import s3torchconnector.dcp
        import torch.distributed.checkpoint

        super().__init__(run, tensors)
        self.dcp, self.s3 = torch.distributed.checkpoint, s3torchconnector.dcp
        self.config = s3torchconnector.S3ClientConfig(force_path_style=True)

    def writer(self, step: int):
        return self.s3.S3StorageWriter("us-east-1", f"s3://{BUCKET}/{self.run}/{step}", self.config, thread_count=4)

    def save(self, step: int) -> None:
        self.dcp.save(self.tensors, storage_writer=self.writer(step), no_dist=True)

    def restore(self, step: int) -> None:
        reader = self.s3.S3StorageReader("us-east-1", f"s3://{BUCKET}/{self.run}/{step}", self.config)
        self.dcp.load(self.tensors, storage_reader=reader, no_dist=True)


class DcpAsync(Dcp):
    """Uses `async_save`, with a stager that keeps its buffer from one save to the next."""

    def __init__(self, run: str, tensors: Tensors) -> None:
        from torch.distributed.checkpoint.staging import BlockingAsyncStager

        super().__init__(run, tensors)
        self.stager = BlockingAsyncStager(cache_staged_state_dict=True)

    def prepare(self) -> None:
        """Allocates and touches the stager's buffer, as orch does. The stager would pin it, which needs a GPU."""
        self.stager.state_dict_cache = {name: torch.zeros_like(tensor) for name, tensor in self.tensors.items()}

    def save(self, step: int) -> None:
        self.upload = self.dcp.async_save(
            self.tensors, storage_writer=self.writer(step), async_stager=self.stager, no_dist=True
        )


class DcpOverlapped(Dcp):
    """Uses `async_save` with DefaultStager's background staging, which overlaps the next forward pass as orch does."""

    def __init__(self, run: str, tensors: Tensors) -> None:
        from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

        super().__init__(run, tensors)
        options = StagingOptions(use_pinned_memory=False, use_shared_memory=False, use_non_blocking_copy=False)
        self.stager, self.staging = DefaultStager(options), None

    def save(self, step: int) -> None:
        reply = self.dcp.async_save(
            self.tensors, storage_writer=self.writer(step), async_stager=self.stager, no_dist=True
        )
        self.staging, self.upload = reply.staging_completion, reply.upload_completion

    def before_update(self) -> None:
        if self.staging:
            self.staging.result()


METHODS = {"orch": Orch, "torch.save": TorchSave, "dcp": Dcp, "dcp-async": DcpAsync, "dcp-overlapped": DcpOverlapped}
