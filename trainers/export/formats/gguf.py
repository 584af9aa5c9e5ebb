"""Writes a GGUF file and Ollama's Modelfile, and checks the file in llama.cpp against the trained model."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from orchestrator.data.prepared.reader import PackedSequence
from orchestrator.data.tokenizing.tokenizer import ModelTokenizer
from orchestrator.evaluation.chat_format import ChatFormat
from orchestrator.models.config import read_settings, token_ids
from orchestrator.models.gguf import CHECK_FILE, GgufCheck
from orchestrator.runs.records import codec
from trainers.export import check
from trainers.export.blueprint import Origin
from trainers.export.folder import Weights, pretrained_folder
from trainers.export.formats import model
from trainers.export.gguf import install, proof, reference, run_converter, server, vocabulary
from trainers.export.modelfile import MODELFILE, modelfile, takes_tools

_UNQUANTISED = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
# Rounding alone stays far below this KL divergence, so an unquantised file above it computes another model.
_MAX_KL_NATS = 0.02
_CONTEXT_TOKENS = 2048
# The file is checked on this if no answer that the run learnt is at hand, as when KTO's first rows are all false.
_ANY_TEXT = "One, two, three, four. A model that was converted correctly predicts the same words as it did before."
_LEAST_LOG_PROB = -100.0  # llama.cpp gives the lowest float for a probability that rounds to zero.


def write(folder: Path, origin: Origin, weights: Weights) -> str:
    """Writes and checks the file, and returns the sentences that say what the check found."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        conversion = _Conversion(origin, install.installed(), Path(scratch))
        conversion.try_vocabulary()
        _say("Merging the adapter" if origin.recipe.training.adapter else "Writing the model")
        conversion.whole.mkdir()
        model.write(conversion.whole, origin, weights)
        generation = read_settings(str(conversion.whole), None, "generation_config.json") or {}
        stops = token_ids(origin.stop_tokens, generation.get("eos_token_id"))
        _say("Running the trained model and its base")
        trained = reference.log_probs(model.as_base(conversion.whole, origin), conversion.probes)
        has_gain = (origin.held_out or origin.sample) and not origin.base_is_random
        base = reference.log_probs(origin.base, conversion.probes) if has_gain else None
        path = folder / f"{origin.recipe.name}-{origin.weight_type}.gguf"
        _say(f"Converting it to {origin.weight_type}")
        unquantised = conversion.convert(path, stops)
        _say("Checking it in llama.cpp")
        agreement = conversion.check(path, trained, stops)
        # A large divergence may come from quantising, which is only reported. The unquantised file tells.
        is_in_doubt = agreement.kl_nats > _MAX_KL_NATS and unquantised != path
        exact = conversion.check(unquantised, trained, stops) if is_in_doubt else agreement
        if exact.kl_nats > _MAX_KL_NATS:
            raise check.failed(f"in llama.cpp it predicts other tokens, with a KL divergence of {exact.kl_nats:.3f}")
    result = conversion.result(agreement, trained, base)
    (folder / CHECK_FILE).write_bytes(codec.encode(result))
    bos = vocabulary.added_bos(conversion.tokenizer, conversion.chat)
    (folder / MODELFILE).write_text(modelfile(origin, stops, f"./{path.name}", added_bos=bos), encoding="utf-8")
    return result.summary


@dataclass(frozen=True)
class _Conversion:
    """The steps of one export, which keep their files in `scratch`."""

    origin: Origin
    llama_cpp: install.LlamaCpp
    scratch: Path

    @property
    def whole(self) -> Path:
        """The folder of the whole model in transformers' format, which the converter reads."""
        return self.scratch / "whole"

    @cached_property
    def tokenizer(self) -> ModelTokenizer:
        return ModelTokenizer("the model", dict(self.origin.tokenizer_files))

    @cached_property
    def chat(self) -> ChatFormat | None:
        return ChatFormat.of(self.origin.tokenizer_files, self.origin.sample)

    @cached_property
    def probes(self) -> list[reference.Probe]:
        sequences, sides = self.origin.held_out or self.origin.sample, self.origin.recipe.training.objective.sides
        first, *others = self.tokenizer.backend.encode(_ANY_TEXT).ids
        return reference.choose_probes(sequences or [PackedSequence.of([first], others)], sides)

    def try_vocabulary(self) -> None:
        """Converts only the config and the tokenizer, so that what llama.cpp lacks is refused before the long work."""
        (folder := self.scratch / "vocabulary").mkdir()
        with pretrained_folder(folder, self.origin):
            skeleton = self.origin.base.skeleton()
            skeleton.config.architectures = [type(skeleton).__name__]
            skeleton.config.save_pretrained(folder)
        self._run_converter(folder, self.origin.stop_tokens, "--vocab-only", "--outfile", folder / "vocabulary.gguf")

    def convert(self, path: Path, stops: Sequence[int]) -> Path:
        """Turns the whole model into the file at `path`, and returns the unquantised file, which may be the same."""
        weight_type = self.origin.weight_type
        is_quantised = weight_type not in _UNQUANTISED.values()
        unquantised = self.scratch / "unquantised.gguf" if is_quantised else path
        first_type = _UNQUANTISED[self.origin.dtype] if is_quantised else weight_type
        self._run_converter(self.whole, stops, "--outtype", first_type, "--outfile", unquantised)
        shutil.rmtree(self.whole)
        if is_quantised:
            install.run([self.llama_cpp.quantiser, unquantised, path, weight_type], "llama.cpp's quantiser")
        return unquantised

    def check(self, path: Path, trained: torch.Tensor, stops: Sequence[int]) -> proof.Agreement:
        with server.running(self.llama_cpp, path, _CONTEXT_TOKENS) as running:
            renders_tools = bool(self.chat and proof.check_prompts(running, self.chat))
            proof.check_tokens(running, self.tokenizer, self.probes, self.chat)
            # A run on plain text has trained no stop token but the one that ends a document.
            trained_stops = self.origin.stop_tokens or [self.tokenizer.eos_id]
            proof.check_stops(running, self.tokenizer, trained_stops, self.probes[0].tokens[:1])
            allowed_stops = {*stops, self.tokenizer.eos_id}
            agreement = proof.compare_predictions(running, self.tokenizer, self.probes, trained, allowed_stops)
        return agreement._replace(renders_tools=renders_tools)

    def result(self, agreement: proof.Agreement, trained: torch.Tensor, base: torch.Tensor | None) -> GgufCheck:
        tokens = torch.tensor([[probe.tokens[at]] for probe in self.probes for at in probe.targets])
        signs = torch.tensor([probe.sign for probe in self.probes for _ in probe.targets])
        trained_log_probs = trained.gather(1, tokens)[:, 0]
        base_log_probs = None if base is None else base.gather(1, tokens)[:, 0]

        def loss_over_trained(log_probs: torch.Tensor) -> float:
            return float((signs * (trained_log_probs - log_probs))[signs != 0].mean())

        if base_log_probs is not None and loss_over_trained(base_log_probs) <= 0:
            # An earlier run on the same adapter may have taught the rejected answers too. Then only chosen ones count.
            signs = signs.clamp(min=0)

        return GgufCheck(
            weight_type=self.origin.weight_type,
            llama_cpp=install.COMMIT,
            tokens=len(tokens),
            held_out=bool(self.origin.held_out),
            kl_nats=agreement.kl_nats,
            same_top_share=agreement.same_top_share,
            added_loss=loss_over_trained(torch.tensor(agreement.log_probs).clamp(min=_LEAST_LOG_PROB)),
            gain=None if base_log_probs is None else loss_over_trained(base_log_probs),
            is_chat=bool(self.chat),
            llama_cpp_takes_tools=agreement.renders_tools,
            ollama_takes_tools=bool(self.chat and takes_tools(self.chat)),
        )

    def _run_converter(self, folder: Path, stops: Sequence[int], *options: object) -> None:
        vocabulary.write_sentencepiece_model(folder)
        metadata = self.scratch / "metadata.json"
        metadata.write_text(json.dumps(vocabulary.metadata(self.tokenizer, self.chat, stops)))
        program = [sys.executable, "-P", run_converter.__file__, self.llama_cpp.folder, metadata]
        command = [*program, folder, "--model-name", self.origin.recipe.name, *options]
        install.run(command, "llama.cpp's converter", os.environ | {"HF_HUB_OFFLINE": "1"})


def _say(step: str) -> None:
    """Prints a step, which `orch export` shows as its progress."""
    print(step, flush=True)
