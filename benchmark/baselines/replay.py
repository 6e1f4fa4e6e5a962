"""The replay buffer of VIME and EX2."""

from typing import Any

import torch
from torch import Tensor

import a3c_tcmemory as a3c


class Replay:
    """A ring buffer of the latest `capacity` rows."""

    def __init__(self, capacity: int, row_shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        byte_count = capacity * torch.Size(row_shape).numel() * dtype.itemsize
        a3c.check_memory(3 * byte_count, "The replay buffer", "--replay-size")  # a checkpoint makes two copies
        self.rows = torch.empty(capacity, *row_shape, dtype=dtype, device=device)
        self.added_count = 0  # including the rows that have been overwritten

    def __len__(self) -> int:
        return min(self.added_count, len(self.rows))

    def add(self, rows: Tensor) -> None:
        rows = rows[-len(self.rows) :]
        self.rows[(self.added_count + torch.arange(len(rows))) % len(self.rows)] = rows
        self.added_count += len(rows)

    def sample(self, row_count: int) -> Tensor:
        return self.rows[torch.randint(len(self), (row_count,))]

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows[: len(self)].clone(), "added_count": self.added_count}  # a view would save all rows

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.added_count = state["added_count"]
        self.rows[: len(self)] = state["rows"]
