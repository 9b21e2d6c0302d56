"""The released Python names, by module. Everything else may move.

`name()` keeps every parameter that the old code gave it. `name(a, b=)` keeps those, for callers pass no others: `a` by
place or by name, and `b` by name. A bare `name` only has to exist.
"""

import re
from functools import reduce
from importlib import import_module

PROMISED = {
    "burnish": """
        train() resume() check() evaluate() export() verify() load() fit() BurnishError models
        Run() Run.config Run.summary Run.history
        Trainer() Trainer.train_epoch() Trainer.validate() Trainer.restore_best() Trainer.close()
        Trainer.run Trainer.epoch Trainer.validation_due
        Callback.on_start() Callback.on_log() Callback.on_finding() Callback.on_checkpoint() Callback.on_end()""",
    "burnish.checkpoints": "read_weights()",
    "burnish.cli": "main()",
    "burnish.config.recipes": "RECIPES RecipeEntry()",
    "burnish.config.shared": "Section Settings()",
    "burnish.config.vit": "ViTSettings()",
    "burnish.data.order": """
        EpochOrder(samples, batch_size, seed) EpochOrder.indices() EpochOrder.epoch() EpochOrder.seed
        EpochOrder.steps_per_epoch OrderedBatches.order generator()""",
    "burnish.data.pixels": """
        Preprocessing() Preprocessing.resize Preprocessing.crop Preprocessing.load() Preprocessing.normalised()
        preprocessing_of()""",
    "burnish.data.scenes": "write_scenes() write_boards()",
    "burnish.engine.stage": """
        Stage(name, task, batches, steps, train, validate, metric)
        Batches.steps_per_epoch Batches.size() Batches.load()""",
    "burnish.engine.task": """
        Task.count() Task.forward() Task.prepare() Task.after_step() Task.param_groups() Task.probe() Task.blocks()
        Loss(total, figures) Loss.total Loss.figures ParamGroup() Probe(embeddings=)
        split_by_decay(name, params, lr_scale=)""",
    "burnish.errors": "InputError",
    "burnish.hardware": "Machine.device matrix_rate()",
    "burnish.hardware.footprint": "Footprint(trained, step_flops, released=) Footprint.trained Footprint.step_flops",
    "burnish.inference.encoder": "Encoder(network, preprocessing, machine) Encoder.class_tokens() Picture.of()",
    "burnish.metrics.evaluation": "Evaluation(metrics, counts, examples) percent_of()",
    "burnish.metrics.neighbours": "nearest() knn_predictions()",
    "burnish.models": "build_student_teacher(settings, device) load_teacher(settings, weights, shard, device)",
    "burnish.models.pretrained": "local_folder()",
    "burnish.models.vit.network": "VisionTransformer.forward() VisionTransformer.initialise()",
    "burnish.readers": """
        open_image() CheckedData.rows CheckedData.train CheckedData.val CheckedData.test Record.where
        Record.image Record.caption Record.question Record.answer Record.label Record.input Record.target""",
    "burnish.recipes.recipe": """
        Plan(parameters, steps, seconds) Recipe(settings, data, machine) Recipe.metric Recipe.plan() Recipe.footprint()
        Recipe.prepare() Recipe.evaluate() Recipe.stages() Recipe.headline() Recipe.package() Recipe.next_commands()
        Recipe.evaluate_model()""",
    "burnish.release.package": "Package.runner Package.write Package.reference Package.card",
    "burnish.release.vit.package": "vit_package(source, format_name, about)",
    "burnish.release.vit.source": "trained_source(network, head, preprocessing, base_models)",
}


def names_in(module):
    """Each name, with what stands in its brackets, or None where it has none."""
    return {found[1]: found[2] for found in re.finditer(r"([\w.]+)(?:\((.*?)\))?", PROMISED[module])}


def find(module, name):
    return reduce(getattr, name.split("."), import_module(module))
