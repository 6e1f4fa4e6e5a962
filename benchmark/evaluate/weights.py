"""Reshapes stored weights for a layer that has gained inputs, such that it computes the same outputs."""

import torch
import torch.nn.functional as F
from torch import Tensor

# A MiniGrid cell has a weight row for each code of its type, colour and state: 10, 5 and 3 in a stock environment,
# and 31 each in any other. These are the stock rows' indices among the latter.
STOCK_ROWS = [*range(10), *range(31, 36), *range(62, 65)]
CUSTOM_ROW_COUNT = 93


def resize_code_rows(weight: Tensor, shape: torch.Size) -> Tensor:
    """Convert a one-hot layer between a stock MiniGrid and a user's. Return any other `weight` unchanged."""
    if weight.ndim != 2 or weight.shape[1:] != shape[1:] or weight.shape == shape:
        return weight
    if len(weight) * CUSTOM_ROW_COUNT == shape[0] * len(STOCK_ROWS):
        cells = weight.new_zeros(shape).unflatten(0, (-1, CUSTOM_ROW_COUNT))
        cells[:, STOCK_ROWS] = weight.unflatten(0, (-1, len(STOCK_ROWS)))
        return cells.flatten(0, 1)
    if len(weight) * len(STOCK_ROWS) == shape[0] * CUSTOM_ROW_COUNT:
        return weight.unflatten(0, (-1, CUSTOM_ROW_COUNT))[:, STOCK_ROWS].flatten(0, 1)
    return weight


def pad_format_1_weight(name: str, weight: Tensor, shape: torch.Size, feature_count: int) -> Tensor:
    """Return the parameter `name`, or an optimiser's statistic of it, with zeros for the inputs that are new."""
    if name.endswith("context_weight"):  # the observation's other entries precede the last action
        return F.pad(weight, (0, 0, feature_count, 0))
    if weight.ndim == len(shape) == 5:  # the first image kernel now reaches the last rows and columns
        return F.pad(weight, (0, max(0, shape[4] - weight.shape[4]), 0, max(0, shape[3] - weight.shape[3])))
    return resize_code_rows(weight, shape)
