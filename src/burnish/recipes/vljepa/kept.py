"""What a run keeps of its model: enough to release any checkpoint, and a few results to hold each release to."""

from collections.abc import Container, Mapping
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn

from burnish.data.cache import weights_digest
from burnish.data.preprocessing import Preprocessing
from burnish.errors import InputError
from burnish.files import read_json, write_json
from burnish.hardware import choose_machine
from burnish.models.pretrained import quiet_transformers
from burnish.models.vljepa.modeling_vljepa import VLJepaConfig, VLJepaModel, drop_unused_pooler
from burnish.models.vljepa.processing_vljepa import VLJepaProcessor
from burnish.recipes.vljepa import encoders
from burnish.recipes.vljepa.build import Assembled, encoder_names, is_continued, load_release
from burnish.recipes.vljepa.encoding import Encoding
from burnish.recipes.vljepa.export import package
from burnish.recipes.vljepa.features import Features
from burnish.recipes.vljepa.settings import RANDOM, VLJepaSettings
from burnish.release.package import KeptCheckpoint, Outputs, Package, Probes, SpotCheck
from burnish.release.spot_check import EXAMPLES

_SIDES = ("x_encoder", "y_encoder")


def base_models(encoding: Encoding, settings: VLJepaSettings) -> list[str]:
    names = dict.fromkeys([*encoding.model.config.base_models, *encoder_names(settings.of_model)])
    return [name for name in names if name != RANDOM]


def keep(encoding: Encoding, settings: VLJepaSettings, tails: Mapping[str, nn.Module], folder: Path) -> None:
    """Checkpoints leave out what is frozen. A random encoder is stored here, and a pretrained one by its digest."""
    model, digests, tuned = encoding.model, {}, {}
    tensors = {"logit_bias": model.logit_bias.detach()}
    for side, name in zip(_SIDES, encoder_names(settings.of_model)):
        if getattr(settings, side).lr_multiplier:
            continue
        if name == RANDOM:
            tensors |= getattr(model, side).state_dict(prefix=f"{side}.")
        else:
            tuned[side] = list(tails[side].state_dict()) if side in tails else []
            digests[side] = _digest(getattr(model, side), tuned[side])
    with quiet_transformers():
        model.config.save_pretrained(folder)
        encoding.processor.save_pretrained(folder)
    (folder / "frozen.safetensors").write_bytes(save({key: value.cpu().contiguous() for key, value in tensors.items()}))
    pretrained = {"base_models": base_models(encoding, settings), "digests": digests, "tuned": tuned}
    write_json(folder / "pretrained.json", pretrained)


def _digest(encoder: nn.Module, tuned: Container[str]) -> str:
    return weights_digest({name: tensor for name, tensor in encoder.state_dict().items() if name not in tuned})


def checkpoint_package(kept: KeptCheckpoint) -> Package:
    with quiet_transformers():
        model = VLJepaModel(VLJepaConfig.from_pretrained(kept.folder)).eval()
        processor = VLJepaProcessor.from_pretrained(kept.folder, trust_remote_code=False)
    weights = load_file(kept.folder / "frozen.safetensors")
    weights |= {f"text_{key}" if key.startswith("decoder.") else key: value for key, value in kept.weights.items()}
    weights = {key: value for key, value in weights.items() if key not in ("is_trained", "blend")}
    pretrained = read_json(kept.folder / "pretrained.json")
    for side, digest in pretrained["digests"].items():
        tuned = pretrained.get("tuned", {}).get(side, ())
        weights = _frozen_encoder(kept, model.config, side, digest, tuned).state_dict(prefix=f"{side}.") | weights
    model.load_state_dict(weights)
    assembled = Assembled(model, processor, is_aligned=True)
    encoding = Encoding(assembled, Preprocessing.from_folder(kept.folder), choose_machine("cpu", "fp32"))
    return package(encoding, pretrained["base_models"])


def _frozen_encoder(
    kept: KeptCheckpoint, config: VLJepaConfig, side: str, digest: str, tuned: Container[str]
) -> nn.Module:
    """The run's release has a copy, so a finished run does not need its starting models."""
    if kept.release and _digest(encoder := getattr(load_release(kept.release).model, side), tuned) == digest:
        return encoder
    name = encoder_names(kept.settings.of_model)[_SIDES.index(side)]
    if is_continued(name):
        encoder = getattr(load_release(name).model, side)
    else:
        is_x = side == "x_encoder"
        encoder = (encoders.vision_tower if is_x else encoders.text_tower)(encoders.load_whole(name), name).module
        drop_unused_pooler(encoder, config.image_pooling if is_x else config.text_pooling)
    if _digest(encoder, tuned) != digest:
        raise InputError(f"{name} no longer has the weights that this checkpoint was trained with. Put those back.")
    return encoder


def spot_check(val: Features) -> SpotCheck:
    """Vectors, since a rank depends on the gallery, and a near tie may fall either way."""
    first_of_each = {val.digests[str(record.image)]: record for record in reversed(val.records)}
    few = replace(val, records=list(first_of_each.values())[:EXAMPLES])
    encoding, pairs = few.encoding, few.pairs
    images = encoding.predictions(few.images())
    outputs: Outputs = {"image_embeds": images, "text_embeds": few.targets()}
    options = {}
    if len(pairs.asked):
        options["questions"] = [pairs.questions[at] for at in pairs.asked[:, 2]]
        outputs["answer_embeds"] = few.predictions()
    if (decoder := encoding.model.text_decoder) is not None:
        opening: Tensor = torch.tensor([[0, 1]] * len(images), device=encoding.machine.device)
        outputs["decoder logits"] = decoder.logits(decoder(images.to(opening.device), opening))
    return SpotCheck(Probes([Path(path) for path in pairs.paths], pairs.texts, options), outputs)
