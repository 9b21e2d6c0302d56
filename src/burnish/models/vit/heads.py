"""The head of DINO and of iBOT: a projection onto the unit sphere, and the prototypes that it is compared with."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from burnish.errors import InputError

_WEIGHT_STD = 0.02
_KMEANS_ROUNDS = 20


class PrototypeHead(nn.Module):
    def __init__(self, widths: Sequence[int], prototypes: int) -> None:
        """`widths` runs from the backbone's, through the hidden layers', to the bottleneck's."""
        super().__init__()
        self.widths = tuple(widths)
        self.mlp = nn.Sequential(*[part for pair in pairwise(widths) for part in (nn.GELU(), nn.Linear(*pair))][1:])
        self.last_layer = nn.Linear(widths[-1], prototypes, bias=False)
        for name, tensor in self.named_parameters():
            nn.init.normal_(tensor, std=0.0 if name.endswith("bias") else _WEIGHT_STD)

    def forward(self, tokens: Tensor) -> Tensor:
        """Unit vectors, in float32."""
        return functional.normalize(self.mlp(tokens).float(), dim=-1)

    def scores(self, vectors: Tensor) -> Tensor:
        with torch.autocast(vectors.device.type, enabled=False):  # 16 bits are too coarse for so sharp a softmax
            return self.last_layer(vectors)

    @torch.no_grad()
    def start_from(self, tokens: Tensor) -> None:
        """Make a linear head's targets mean something from the first step, as those of a random head do not.

        The projection becomes the tokens' principal components, half whitened, and the prototypes their clusters.
        """
        mean = tokens.mean(0)
        _, singular, directions = torch.linalg.svd(tokens - mean, full_matrices=False)
        count = min(self.widths[-1], int((singular > 1e-3 * singular[0]).sum()))
        if count:  # otherwise the tokens are all alike, and noise is as good a start as any
            weight = tokens.new_zeros(self.widths[::-1])
            weight[:count] = directions[:count] / singular[:count, None].sqrt()
            self._project_by(weight, -weight @ mean)
        self.last_layer.weight.copy_(spherical_kmeans(self(tokens), self.last_layer.out_features))

    @torch.no_grad()
    def imitate(self, teacher: "PrototypeHead", seen: tuple[Tensor, Tensor] | None) -> None:
        """Take another head's prototypes and, if this one is linear, the ridge regression onto that head's outputs.

        `seen` holds what this head and that one see of the same images.
        """
        self.last_layer.weight.copy_(teacher.last_layer.weight)
        if seen and len(self.widths) == 2:
            tokens, teacher_tokens = seen
            wanted, mean = teacher(teacher_tokens), tokens.mean(0)
            centred = tokens - mean
            scatter = centred.T @ centred
            ridge = (0.1 * scatter.diagonal().mean() + 1e-6) * torch.eye(len(scatter))
            weight = torch.linalg.solve(scatter + ridge, centred.T @ wanted).T
            self._project_by(weight, wanted.mean(0) - weight @ mean)

    def _project_by(self, weight: Tensor, bias: Tensor) -> None:
        # The output is normalised, so the scale is free. At the usual one, a learning rate means what it usually does.
        scale = _WEIGHT_STD / weight.square().mean().sqrt().clamp_min(1e-6)
        self.mlp[0].load_state_dict({"weight": weight * scale, "bias": bias * scale})


def spherical_kmeans(vectors: Tensor, clusters: int) -> Tensor:
    """Unit centres for unit `vectors`. The noise parts centres that start on one vector, when vectors are few."""
    chosen = torch.randperm(max(len(vectors), clusters))[:clusters] % len(vectors)
    centres = functional.normalize(vectors[chosen] + 0.01 * torch.randn(clusters, vectors.shape[1]), dim=1)
    for _ in range(_KMEANS_ROUNDS):
        sums = torch.zeros_like(centres).index_add_(0, (vectors @ centres.T).argmax(1), vectors)
        centres = functional.normalize(sums + 1e-3 * centres, dim=1)  # a centre that nothing chose stays
    return centres


def stored_head(tensors: Mapping[str, Tensor], name: str, where: str) -> PrototypeHead | None:
    """The head called `name` among a checkpoint's `Weights.heads`, if it has one."""
    own = {key.removeprefix(f"{name}."): held.float() for key, held in tensors.items() if key.startswith(f"{name}.")}
    if not own:
        return None
    try:
        if "last_layer.weight_v" in own:  # DINOv2 stores its prototypes as directions and lengths
            directions = functional.normalize(own.pop("last_layer.weight_v"), dim=1)
            own["last_layer.weight"] = own.pop("last_layer.weight_g") * directions
        layers = sorted(int(found[1]) for key in own if (found := re.fullmatch(r"mlp\.(\d+)\.weight", key)))
        widths = [own["mlp.0.weight"].shape[1], *(len(own[f"mlp.{layer}.weight"]) for layer in layers)]
        head = PrototypeHead(widths, len(own["last_layer.weight"]))
        head.load_state_dict(own)
    except (KeyError, IndexError, RuntimeError) as error:
        raise InputError(
            f"{where}: the tensors under {name} do not make a DINO head ({error}). Save the backbone without them."
        ) from error
    return head
