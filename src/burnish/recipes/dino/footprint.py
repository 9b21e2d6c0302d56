"""A dino run's size, from its architectures alone."""

from functools import cache
from itertools import pairwise

from burnish.models.vit.architecture import Architecture
from burnish.models.vit.weights import on_meta
from burnish.planning.footprint import Footprint
from burnish.recipes.dino import costs
from burnish.recipes.dino.data import GLOBAL_CROPS, resolutions
from burnish.recipes.dino.settings import DinoSettings
from burnish.recipes.dino.start import StartingModel, head_settings

_COPIES_OF_THE_LOGITS = 5  # the student's, their softmax, the targets, a product and a gradient


def footprint(
    settings: DinoSettings,
    images: int,
    ranks: int,
    start: StartingModel,
    distilled: StartingModel | None,
    gram: StartingModel | None,
) -> Footprint:
    student, teacher, anchor = ((source or start).architecture for source in (start, distilled, gram))
    (backbone, block), width = _parameters(student), student.embed_dim
    heads = sum(
        sum(
            inputs * outputs
            for inputs, outputs in pairwise([width, *head.hidden, head.bottleneck, head.prototypes or 0])
        )
        for head in head_settings(settings).values()
    )
    following = backbone + heads + (_parameters(teacher)[0] + heads if distilled else 0)
    if settings.gram.weight:
        following += _parameters(anchor)[0] * (2 if settings.gram.refresh_every else 1)
    is_sharded = settings.parallel.strategy == "fsdp" and ranks > 1
    keeps_start = not is_sharded and not (settings.gram.weight and gram is None)

    sides = max(sides for sides, _ in resolutions(settings))
    patches, local_patches = ((side // student.patch_size) ** 2 for side in sides[:2])
    crops = GLOBAL_CROPS + settings.crops.local_count
    tokens = GLOBAL_CROPS * patches + settings.crops.local_count * local_patches + crops * student.prefix_tokens
    hidden = (4 if student.ffn_layer == "swiglu" else 2) * student.ffn_hidden
    # A block that drops paths runs on fewer samples, and keeps more copies of the stream for those.
    in_a_block = ((9 if student.pos_embed_grid else 11) + 4 * bool(student.drop_path_rate)) * width + hidden
    ibot = settings.ibot
    masked = GLOBAL_CROPS * patches * ibot.mask_probability * sum(ibot.mask_ratio) / 2 * bool(ibot.weight)
    in_heads = sum(
        rows * (_COPIES_OF_THE_LOGITS * (head.prototypes or 0) + 2 * sum(head.hidden))
        for rows, head in ((crops, settings.dino), (masked, ibot))
    )
    share = -(-min(settings.train.batch_size, images) // ranks)
    flops = costs.step_flops(settings, share, student, teacher, anchor) * min(settings.train.batch_size, images) / share
    return Footprint(
        trained=backbone + heads,
        step_flops=flops,
        following=following,
        frozen=backbone * keeps_start,
        released=backbone,
        evaluated=backbone,
        blocks=student.depth,
        block=block,
        outside_blocks=2 * (heads + backbone - student.depth * block),
        block_activations=4 * tokens * student.depth * in_a_block * (1 - student.drop_path_rate),
        block_inputs=4 * tokens * student.depth * width,
        other_activations=4 * (in_heads + tokens * (4 * width + 6 * student.patch_size**2)),
    )


@cache
def _parameters(architecture: Architecture) -> tuple[int, int]:
    """Of the whole backbone, and of one block."""
    model = on_meta(architecture)
    return sum(p.numel() for p in model.parameters()), sum(p.numel() for p in model.blocks[0].parameters())
