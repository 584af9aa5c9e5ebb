"""Prepares rows with images for a tiny model, and builds trainers that read them."""

import io

import torch
from PIL import Image, ImageOps

from orchestrator.data.preparation import prepare, upload
from orchestrator.data.prepared.reader import PackedData
from orchestrator.data.tokenizing.tokenizer import load_tokenizer
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.training_inputs import ModelSetup
from orchestrator.storage.open import open_store
from tests.conformance.stages import load_with_transformers
from tests.trainers.train.builders import CPU, TinyTrainer, base_in, recipe_for
from tests.vision import WRITERS, as_file, own_inputs_by_tokens, own_loss, own_processor, write_vision_model
from trainers.train.batches import examples_of


def distance(gradients, exact, names):
    ours, theirs = (torch.cat([side[name].flatten() for name in names]) for side in (gradients, exact))
    return (ours - theirs).norm() / theirs.norm()


class ImageSetting:
    """A model, eight rows, and one batch that holds them all."""

    def __init__(self, name, folder, pack=True, objective="sft"):
        self.folder, self.model = folder, write_vision_model(name, folder / "model")
        self.rows, self.objective = WRITERS[objective](folder, 8), objective
        data = {"path": str(folder / "rows.jsonl"), "seq_len": 600, "pack": pack}
        recipe = Recipe(name="test", model=str(self.model), data=data, objective=objective)
        store = open_store(str(folder / "store"))
        upload(prepared := prepare(recipe), store)
        self.data = PackedData(store, prepared.info, folder / "cache")
        self.batch = self.data.batch(1, prepared.info.sequences, 0)
        self._own = {}
        self.setup = ModelSetup(has_images=True, image_processor=load_tokenizer(recipe).image_processor)

    def trainer(self, method, hardware=CPU, *, is_frozen=True, changes_pixels=False, **execution):
        def inverted(image):
            return as_file(ImageOps.invert(Image.open(io.BytesIO(self.data.image(image)))))

        recipe = recipe_for(method, max_grad_norm=0, freeze_vision_tower=is_frozen)
        recipe = recipe.model_copy(update={"objective": self.objective})
        base = base_in(self.model, setup=self.setup, trains_vision=not is_frozen)
        return TinyTrainer(base, recipe, hardware, inverted if changes_pixels else self.data.image, **execution)

    def own_loss_and_gradients(self, dtype):
        """Returns what transformers alone computes for the batch, an example at a time."""
        if dtype not in self._own:
            model = load_with_transformers(self.model, dtype=dtype).train()
            inputs = own_inputs_by_tokens(own_processor(self.model), self.rows, self.folder)
            (loss := own_loss(model, inputs, examples_of(self.batch))).backward()
            gradients = {
                name: (0 * weight if weight.grad is None else weight.grad).detach().float()
                for name, weight in model.named_parameters()
            }
            self._own[dtype] = loss.item(), gradients
        return self._own[dtype]
