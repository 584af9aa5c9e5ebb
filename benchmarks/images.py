"""Compares training on images with TRL's SFTTrainer, the tower's memory with the plan, and preparation at two sizes.

speed:  Both sides train the same LoRA on the text model, with the tower frozen, on the same rows in the same order,
        with the same processor settings, batch, precision and threads. Each row has an image of its own. Each
        measurement is a process of its own, the sides take turns, and medians are compared.
memory: The plan's peak beside that of the trainer's live tensors. The towers have their published widths and fewer
        layers, and the text models are narrow, so that the tower decides the peak.
data:   The peak resident memory of `orch data`, with all its processes, on photograph-sized noise.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout, suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch
from harness import Figure, argument_parser, report, say
from PIL import Image

sys.path.insert(0, str(ROOT := Path(__file__).resolve().parents[1]))

from orchestrator.data.preparation import prepare, upload
from orchestrator.data.prepared.reader import PackedData
from orchestrator.models.config import read_config
from orchestrator.models.images import processor_files
from orchestrator.planning.job import describe_job
from orchestrator.planning.performance.memory import gpu_memory
from orchestrator.recipe.load import load_recipe
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.offers import ExecutionConfig
from orchestrator.storage.open import open_store
from trainers.session.session import Session
from trainers.train.batches import examples_of
from trainers.train.loop import train
from trainers.train.modeling.base import Base

OURS = "orch"
PEERS = {"TRL default": {}, "TRL tuned": {"gradient_checkpointing": False}}
_SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16, "num_hidden_layers": 3}
_QWEN = {"hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "depth": 3}
# Each tower has its sizes, and the settings of its image processor and of its whole processor.
TOWERS = {
    "qwen3_5": (_QWEN, {}, {}),
    "qwen3_vl": (_QWEN, {}, {}),
    "gemma3": (_SIGLIP | {"image_size": 672, "patch_size": 14}, {"size": {"height": 672, "width": 672}}, {}),
    "gemma4": (
        _SIGLIP | {"num_key_value_heads": 16, "head_dim": 72, "patch_size": 16},
        {"patch_size": 16, "max_soft_tokens": 280},
        {},
    ),
    "mistral3": (
        {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "head_dim": 64}
        | {"num_hidden_layers": 3},
        {"size": {"longest_edge": 1540}},
        {},
    ),
    "idefics3": (
        {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "num_hidden_layers": 3}
        | {"image_size": 512, "patch_size": 16},
        {"size": {"longest_edge": 1024}, "max_image_size": {"longest_edge": 512}},
        {"image_seq_len": 256},
    ),
}
# Each case is a method, whether the tower is frozen, a precision, and whether layers are recomputed.
MEMORY_CASES = (
    ("lora", True, "bf16", True),
    ("full", True, "fp32", False),
    ("lora", False, "bf16", False),
    ("full", False, "bf16", True),
    ("full", False, "fp32", False),
    ("lora", False, "bf16", True),
)


def write_rows(folder, count, size, suffix="png"):
    """Writes rows whose questions and answers differ in length, each with an image of noise."""
    draw, rows = np.random.default_rng(0), []
    for number in range(count):
        Image.fromarray(draw.integers(0, 256, (*size[::-1], 3), np.uint8)).save(folder / f"{number}.{suffix}")
        question, answer = (" ".join(map(str, draw.integers(0, 100, draw.integers(2, 12)))) for _ in range(2))
        rows.append({"image": f"{number}.{suffix}", "prompt": f"What about {question}?", "completion": answer})
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def train_with_trl(assignment, rows, settings, stopwatch):
    """Returns the loss of each step. The rows are put in the order in which orch reads them."""
    import trl
    from datasets import Dataset
    from datasets import Image as ImageColumn
    from peft import LoraConfig
    from transformers import AutoModelForImageTextToText

    from tests.vision import message, own_processor

    spec, folder, on_cpu = assignment.spec, assignment.scratch, not torch.cuda.is_available()
    recipe, data = spec.recipe, PackedData(open_store(assignment.store_url), spec.data, folder)
    (processor_folder := folder / "processor").mkdir()
    for name, content in data.tokenizer_files().items():
        (processor_folder / name).write_bytes(content)
    for name, content in processor_files({}, spec.setup.image_processor).items():
        (processor_folder / name).write_text(json.dumps(content))
    processor = own_processor(processor_folder, spec.setup.image_processor.model_type)
    texts = [processor.decode(example.tokens) for example in examples_of(data.batch(1, len(rows), recipe.train.seed))]
    ordered = [next(row for row in rows if row["prompt"] in text) for text in texts]
    # orch does not train the newline after the stop token, which the model never writes.
    processor.chat_template = processor.chat_template.replace(
        "<end_of_utterance>\n", "<end_of_utterance>{{ '\\n' if message.role != 'assistant' }}"
    )
    examples = [
        {
            "images": [str(folder / row["image"])],
            "prompt": [message("user", None, row["prompt"])],
            "completion": [message("assistant", row["completion"])],
        }
        for row in ordered
    ]
    options = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "bf16": not on_cpu, "use_cpu": on_cpu}
    options |= {"max_steps": recipe.train.steps, "per_device_train_batch_size": recipe.batch_size, "logging_steps": 1}
    options |= {"learning_rate": recipe.train.learning_rate, "lr_scheduler_type": "constant", "max_length": None}
    options |= {"train_sampling_strategy": "sequential"}
    model = AutoModelForImageTextToText.from_pretrained(recipe.model, dtype=torch.float32 if on_cpu else torch.bfloat16)
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(str(folder / "trl"), **options, **settings),
        train_dataset=Dataset.from_list(examples).cast_column("images", [ImageColumn()]),
        processing_class=processor,
        peft_config=LoraConfig(r=recipe.lora.rank, lora_alpha=recipe.lora.alpha, target_modules=".*text_model.*_proj"),
        callbacks=[stopwatch],
    )
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def measure_side(args):
    from training import Stopwatch, create_assignment

    class Recorder(Stopwatch):
        losses = []

        def send(self, report):
            super().send(report)
            self.losses += [report.values["loss"]] if "loss" in report.values else []

    torch.set_num_threads(args.threads)
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        os.environ["ORCH_CACHE"], folder = scratch, Path(scratch)
        rows = write_rows(folder, args.steps * args.batch_size, (640, 480))
        settings = {"steps": args.steps, "batch_size": args.batch_size, "schedule": "constant", "warmup_steps": 0}
        data = {"path": "rows.jsonl", "max_image_pixels": args.max_image_pixels, "pack": False}
        (folder / "speed.yaml").write_text(json.dumps({"model": args.model, "data": data, "train": settings}))
        assignment, stopwatch = create_assignment(load_recipe(folder / "speed.yaml"), folder), Recorder()
        if args.side == OURS:
            with Session(assignment, stopwatch) as session:
                train(session)
        losses = stopwatch.losses or train_with_trl(assignment, rows, PEERS[args.side], stopwatch)
    return len(rows) / stopwatch.seconds()["wall"], losses


def speed_figures(args):
    speeds, losses = {side: [] for side in (OURS, *PEERS)}, {}
    for side in [*speeds] * args.rounds:
        speed, losses[side] = json.loads(subprocess.check_output([sys.executable, *sys.argv, "--side", side]))
        speeds[side].append(speed)
        say(f"{side}: {speed:.3f} rows per second, losses {losses[side]}")
    medians = {side: statistics.median(values) for side, values in speeds.items()}
    yield from (Figure(f"{side}: rows per second", value) for side, value in medians.items())
    yield from (Figure(f"speed / {peer}", medians[OURS] / medians[peer], 1.2, True) for peer in PEERS)
    # Later steps also differ by the adapters' random start.
    errors = [abs(ours / theirs - 1) for ours, theirs in zip(losses[OURS], losses["TRL default"], strict=True)]
    yield Figure("loss of the first step: difference from TRL's, %", 100 * errors[0], 0.01)
    yield Figure("loss of the later steps: largest difference from TRL's, %", 100 * max(errors))


def write_model(kind, folder):
    """Writes a narrow text model with a tower of its published width."""
    from unittest import mock

    from tests import vision
    from tests.conformance import checkpoints

    (tower, settings, options), family = TOWERS[kind], vision.FAMILIES[kind]
    changes = {"tower": family.get("tower", {}) | tower, "settings": family["settings"] | settings}
    changes["options"] = family.get("options", {}) | options
    with mock.patch.dict(family, changes), mock.patch.object(checkpoints, "MAX_PARAMS", 1e9):
        return vision.write_vision_model(kind, folder)


def plan_case(model, method, is_frozen, rows=2):
    """Returns the planner's job for the rows beside `model`, the base, and a function that opens the prepared rows."""
    data = {"path": str(model.parent / "rows.jsonl"), "pack": False}
    train_settings = {"steps": 1, "batch_size": rows, "fused_kernels": False, "freeze_vision_tower": is_frozen}
    recipe = Recipe(name="memory", model=str(model), method=method, data=data, train=train_settings)
    upload(prepared := prepare(recipe), open_store(str(model.parent / "store")))
    job = describe_job(recipe, prepared.info)
    base = Base(read_config(str(model), None), str(model), setup=job.work.setup, trains_vision=not is_frozen)
    return job, base, partial(open_data, model.parent, prepared.info)


def open_data(folder, info):
    return PackedData(open_store(str(folder / "store")), info, folder / "cache")


def planned_and_measured_gib(model, rows, method, is_frozen, precision, recomputes):
    from planner_memory import measure

    job, base, data = plan_case(model, method, is_frozen, rows)
    execution = ExecutionConfig(precision=precision, micro_batch_size=rows, activation_checkpointing=recomputes)
    return gpu_memory(job.work, execution, 1)[0].total_gib, measure(base, job.recipe, execution, data=data).step


def memory_figures(args):
    kinds, cases = (["idefics3"], MEMORY_CASES[::3]) if args.quick else (args.towers, MEMORY_CASES)
    errors, (rows, *size) = [], args.memory_batch
    for kind in kinds:
        with tempfile.TemporaryDirectory() as scratch:
            write_rows(Path(scratch), rows, size)
            subprocess.run([sys.executable, __file__, "--write-model", kind, f"{scratch}/model"], check=True, stdout=2)
            for case in cases:
                planned_gib, measured_gib = planned_and_measured_gib(Path(scratch, "model"), rows, *case)
                errors.append(planned_gib / measured_gib - 1)
                say(f"{kind} {case}: measured {measured_gib:.3f} GiB, planned {planned_gib:.3f} ({errors[-1]:+.1%})")
    yield Figure("memory: median error, %", 100 * statistics.median(map(abs, errors)))
    yield Figure("memory: worst error, %", 100 * max(map(abs, errors)), 10)


def data_figures(args):
    peaks = []
    for count in (args.rows, 10 * args.rows):
        with tempfile.TemporaryDirectory() as scratch:
            write_rows(folder := Path(scratch), count, (640, 480), "jpg")
            (folder / "data.yaml").write_text(json.dumps({"model": args.model, "data": {"path": "rows.jsonl"}}))
            command, began_at = [sys.executable, "-m", "orchestrator", "data", folder / "data.yaml"], time.monotonic()
            process = psutil.Popen(command, env=os.environ | {"ORCH_CACHE": f"{scratch}/cache"}, stdout=sys.stderr)
            peaks.append(0)
            while process.poll() is None:
                with suppress(psutil.Error):
                    peaks[-1] = max(peaks[-1], sum(one.memory_info().rss for one in (process, *process.children())))
                time.sleep(0.05)
            if process.returncode:
                sys.exit("The data could not be prepared.")
            yield Figure(f"{count:,} images: per second", count / (time.monotonic() - began_at))
            yield Figure(f"{count:,} images: peak memory, MB", peaks[-1] / 1e6)
    yield Figure("peak memory at ten times the size, over that at one", peaks[1] / peaks[0], 1.2)


def main():
    parser, parts = argument_parser(__doc__), ["memory", "data", "speed"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="a SmolVLM or Idefics 3")
    parser.add_argument("--towers", nargs="+", choices=TOWERS, default=TOWERS)
    parser.add_argument("--memory-batch", type=int, nargs=3, default=(2, 768, 576), metavar=("ROWS", "WIDTH", "HEIGHT"))
    parser.add_argument("--quick", action="store_true", help="two cases of `memory`, with one tower")
    parser.add_argument("--max-image-pixels", type=int, default=512 * 512)
    for name, default in (("steps", 4), ("batch-size", 4), ("rounds", 3), ("threads", 2), ("rows", 1000)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--side", choices=[OURS, *PEERS], help="measure only this one, in this process")
    parser.add_argument("--write-model", nargs=2, metavar=("TOWER", "DIR"), help="only write a model for `memory`")
    args = parser.parse_args()
    if args.write_model:  # The measurements fork, which a process cannot do safely once it has computed.
        write_model(args.write_model[0], Path(args.write_model[1]))
    elif args.side:
        print(json.dumps(measure_side(args)))
    else:
        figures = {"memory": memory_figures(args), "data": data_figures(args), "speed": speed_figures(args)}
        report([figure for part in parts if part in args.only for figure in figures[part]], args.json)


if __name__ == "__main__":
    main()
