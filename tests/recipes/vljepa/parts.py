"""A recipe that is ready for step 0, and tiny stand-ins for models on the Hub."""

import torch
import transformers

from burnish.config.resolve import resolve
from burnish.hardware import choose_machine
from burnish.readers import check_data
from burnish.recipes.vljepa.encoders import own_tokenizer
from burnish.recipes.vljepa.recipe import VLJepaRecipe
from burnish.recipes.vljepa.settings import YEncoderSettings

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


def prepared(data, **overrides):
    dotted = {key.replace("__", "."): value for key, value in overrides.items()}
    settings = resolve("vljepa", "tiny", overrides={"data.path": str(data), **dotted})
    torch.manual_seed(0)
    recipe = VLJepaRecipe(
        settings, check_data(settings.data, 0), choose_machine(settings.train.device, settings.train.precision)
    )
    recipe.plan(None)
    recipe.prepare()
    return recipe


@torch.no_grad()
def perturbed(module, size=0.05):
    generator = torch.Generator().manual_seed(1)
    for parameter in module.parameters():
        parameter += size * torch.randn(parameter.shape, generator=generator)
    return module.eval()


def save_stand_in(kind, folder, layers=1):
    tokenizer = own_tokenizer(YEncoderSettings(vocabulary_size=300), ["one red circle", "two red circles"])
    sizes = SIZES | {"num_hidden_layers": layers}
    text = {**sizes, "vocab_size": len(tokenizer), "max_position_embeddings": 48}
    text |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": tokenizer.eos_token_id}
    vision = {**sizes, "image_size": 24, "patch_size": 8}
    configs = {
        "siglip": lambda: transformers.SiglipConfig(text_config=text, vision_config=vision),
        "clip": lambda: transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=12),
        "bert": lambda: transformers.BertConfig(**text),
        "dinov2": lambda: transformers.Dinov2WithRegistersConfig(
            hidden_size=16,
            num_hidden_layers=layers,
            num_attention_heads=2,
            image_size=32,
            patch_size=8,
            num_register_tokens=4,
        ),
        "resnet": lambda: transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]),
    }
    perturbed(transformers.AutoModel.from_config(configs[kind]())).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    transformers.SiglipImageProcessor(size={"height": 24, "width": 24}).save_pretrained(folder)
    return folder
