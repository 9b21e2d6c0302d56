"""The settings of the supervised recipe. Each docstring becomes the setting's help."""

from pydantic import Field

from burnish.config.shared import Section, Settings
from burnish.config.vit import ViTSettings


class ClassifierSettings(Section):
    image_size: int = Field(224, ge=8)
    """The side at which the model sees images. A multiple of its patch size."""
    smoothing: float = Field(0.1, ge=0, lt=1)
    """Label smoothing."""


class SupervisedSettings(Settings):
    vit: ViTSettings = ViTSettings()
    classifier: ClassifierSettings = ClassifierSettings()
