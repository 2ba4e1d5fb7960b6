"""The continuous vision transformer of Wang et al., "CViT: Continuous Vision Transformer for Operator Learning"."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention

from fno.models.stepwise import Stepwise
from fno.settings import ModelConfig

PATCH = 8
HEAD_WIDTH = 64
HIDDEN_RATIO = 2
QUERY_RATIO = 4
"""The width over that of a point's learnt features."""
EMBEDDING_SIZE = 0.02


class AttentionBlock(nn.Module):
    """Attention and then a two-layer perceptron, each added to its normalised input.

    Args:
        width: Of the tokens.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = width // HEAD_WIDTH if width % HEAD_WIDTH == 0 else 1
        self.query = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))
        self.key_and_value = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width))
        self.mix = nn.Linear(width, width)
        hidden = HIDDEN_RATIO * width
        self.perceptron = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)
        )

    def forward(self, tokens: Tensor, context: Tensor) -> Tensor:
        """Update `tokens` (batch, token, width) with what they find in `context` (batch, other token, width)."""
        parts = (self.query(tokens), *self.key_and_value(context).chunk(2, -1))
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        tokens = tokens + self.mix(scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))
        result: Tensor = tokens + self.perceptron(tokens)
        return result


class CViT(Stepwise):
    """A transformer on patches of the input frames, from which each point of the grid reads its change by attention.

    The published network interpolates a grid of learnt features at any point. Here that grid is the data's own.
    Each point's query also holds its own patch's token, and the features start alike in all patches. Otherwise every
    point has to find its patch by itself, and a short training learns nothing.

    Args:
        config: The sizes, and the data that the model is made for.
        encoding: Fixed fields (channel, *space) that tell the network where it is. By default zeros.
    """

    def __init__(self, config: ModelConfig, encoding: Tensor | None = None) -> None:
        super().__init__(config, encoding)
        width = config.width
        inputs = config.in_steps * config.channels + config.encoding_channels
        patch = _patch(config)
        self.padding = [side for points in reversed(config.shape) for side in (0, -points % patch)]
        self.patches = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[config.ndim - 1](inputs, width, patch, patch)
        self.places = nn.Parameter(EMBEDDING_SIZE * torch.randn(patch_count(config), width))
        self.encoder = nn.ModuleList(AttentionBlock(width) for _ in range(config.layers))

        features = math.ceil(width / QUERY_RATIO)
        own_patch, place_in_patch = _locate_points(config)
        self.own_patch: Tensor
        self.register_buffer("own_patch", own_patch, persistent=False)
        self.points = nn.Parameter(torch.randn(patch**config.ndim, features)[place_in_patch])
        self.queries = nn.Sequential(nn.Linear(features, width), nn.LayerNorm(width))
        self.decoder = AttentionBlock(width)
        last = nn.Linear(width, config.out_steps * config.channels)
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), last)

    def change(self, frames: Tensor, out_steps: int) -> Tensor:
        """See `Stepwise.change`."""
        fields = pad(self.with_encoding(frames.flatten(1, 2)), self.padding)
        tokens = self.patches(fields).flatten(2).transpose(1, 2) + self.places
        for block in self.encoder:
            tokens = block(tokens, tokens)
        queries = self.queries(self.points) + tokens.index_select(1, self.own_patch)
        result: Tensor = self.project(self.decoder(queries, tokens)).transpose(1, 2)
        return result.unflatten(2, self.config.shape).unflatten(1, (out_steps, -1))


def patch_count(config: ModelConfig) -> int:
    """The tokens of one history, for a model of this `config`."""
    return math.prod(math.ceil(points / _patch(config)) for points in config.shape)


def _locate_points(config: ModelConfig) -> tuple[Tensor, Tensor]:
    """For each point of the flattened grid, the number of its patch and that of its place in the patch."""
    patch = _patch(config)
    own_patch = torch.tensor(0)
    place_in_patch = torch.tensor(0)
    for points in config.shape:
        indices = torch.arange(points)
        own_patch = own_patch[..., None] * math.ceil(points / patch) + indices // patch
        place_in_patch = place_in_patch[..., None] * patch + indices % patch
    return own_patch.flatten(), place_in_patch.flatten()


def _patch(config: ModelConfig) -> int:
    """Its side, which leaves at least two patches along each axis."""
    return min(PATCH, min(config.shape) // 2)
