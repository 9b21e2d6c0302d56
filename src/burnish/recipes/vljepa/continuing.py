"""Training on from an earlier run's model."""

from burnish.console import warn
from burnish.models.vljepa.modeling_vljepa import VLJepaModel
from burnish.recipes.vljepa.build import drop_decoder, drop_questions
from burnish.recipes.vljepa.encoding import Encoding
from burnish.recipes.vljepa.settings import VLJepaSettings


def forget_what_goes_stale(model: VLJepaModel, *, has_questions: bool) -> None:
    """Training moves the shared space, so a part that is not trained along would give nonsense."""
    if model.text_decoder is not None:
        warn("The starting model's decoder is left out, since training outdates it. decoder.enabled trains a new one.")
        drop_decoder(model)
    if model.config.answers and not has_questions:
        warn(
            "The new model will not answer questions, since this data has none. To keep both, train on the questions "
            "and give the captions as --questions.captions."
        )
        drop_questions(model)


def describe(settings: VLJepaSettings, encoding: Encoding) -> None:
    """Make the settings say what the model is, for its card."""
    config = encoding.model.config
    settings.x_encoder.name = settings.y_encoder.name = str(settings.model)
    settings.x_encoder.grid, settings.x_encoder.image_size = config.grid, encoding.preprocessing.size[0]
    settings.y_encoder.max_tokens = encoding.processor.max_text_tokens
    settings.questions.max_tokens = config.max_question_tokens
    for name in settings.predictor.model_dump(exclude={"noise"}):
        setattr(settings.predictor, name, getattr(config, f"predictor_{name}"))
