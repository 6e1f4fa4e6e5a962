"""A run that is open for playing: its script, its settings and its checkpoint in the format that script reads."""

import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..files import UserError
from .checkpoint import CHECKPOINT_NAME, SCRIPT_COPY_NAME, Checkpoint, RunConfig, read_checkpoint, read_run_config
from .options import PlayOptions, RunOptions
from .permissions import check_permissions
from .protocols import Stateful
from .script import Script, load_script
from .settings import make_args
from .weights import resize_code_rows
lazy from .conversion import convert_checkpoint

# Each is a fraction of the range of the stored outputs. A GPU may round to 10 bits in a convolution.
CPU_TOLERANCE = 1e-3
GPU_TOLERANCE = 2e-2
ABSOLUTE_TOLERANCE = 1e-5


@dataclass(frozen=True)
class TrainedRun:
    options: PlayOptions
    script: Script
    args: Any
    checkpoint: Checkpoint
    has_other_env: bool  # whether `options` change the environment of training

    def restore[Part: Stateful](self, name: str, part: Part, spaces: str) -> Part:
        """Load the entry `name` into `part`, in evaluation mode. `spaces` describes the environment, for an error."""
        try:
            state = self.checkpoint[name]
            if isinstance(part, nn.Module):
                shapes = {key: value.shape for key, value in part.eval().state_dict().items()}
                state = {key: resize_code_rows(value, shapes[key]) for key, value in state.items()}
            part.load_state_dict(state)
        except KeyError, RuntimeError:
            raise self.make_mismatch_error(name, spaces) from None
        return part

    def restore_agent(self, agent: nn.Module, spaces: str) -> nn.Module:
        """Also refuse code under which the weights do not reproduce the outputs that the checkpoint stores."""
        self.restore("agent", agent, spaces)
        if "probe_outputs" in self.checkpoint and not self.reproduces_outputs(agent.train()):
            raise self.make_script_error("does not reproduce the policy's outputs")
        return self.restore("agent", agent, spaces)  # training mode may have changed its buffers

    @torch.no_grad()
    def reproduces_outputs(self, agent: nn.Module) -> bool:
        expected = flatten_outputs(self.checkpoint["probe_outputs"])
        try:
            actual, repeated = (flatten_outputs(agent(*self.checkpoint["probe_inputs"])) for _ in range(2))
        except RuntimeError, TypeError, IndexError:
            return False
        if [output.shape for output in actual] != [output.shape for output in expected]:
            return False
        if not all(map(torch.equal, actual, repeated, strict=True)):  # as with dropout: only the source can be compared
            stored_copy = self.options.run_directory / SCRIPT_COPY_NAME
            return stored_copy.is_file() and stored_copy.read_bytes() == self.script.path.read_bytes()
        tolerance = GPU_TOLERANCE if self.checkpoint["config"].get("cuda") else CPU_TOLERANCE
        return all(is_close(first, second, tolerance) for first, second in zip(actual, expected, strict=True))

    def make_mismatch_error(self, name: str, spaces: str) -> UserError:
        if not self.has_other_env:
            return self.make_script_error(f"does not fit the {name}")
        return UserError(
            f"{self.args.env_id} has {spaces}, which do not fit the {name} in {self.options.run_directory}. "
            "Give an environment with the observations and actions of training."
        )

    def make_script_error(self, cause: str) -> UserError:
        message = f"{self.script.path} {cause} in {self.options.run_directory / CHECKPOINT_NAME}."
        stored_copy = self.options.run_directory / SCRIPT_COPY_NAME
        if stored_copy.is_file() and not stored_copy.samefile(self.script.path):
            command = self.options.format_command(script=stored_copy)
            return UserError(f"{message} If you trust the run's copy of its script, run:\n{command}")
        return UserError(f"{message} Restore the script, its imports and the environment as they were in training.")


def flatten_outputs(outputs: Any) -> list[Tensor]:
    return list(iterate_tensors(outputs))


def iterate_tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value.detach()
    elif isinstance(value, tuple | list):
        for child in value:
            yield from iterate_tensors(child)


def is_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Relative to the range and not to the magnitude, since an early policy's log-probabilities are nearly equal."""
    finite = expected[expected.isfinite()]  # a masked action has a log-probability of -inf
    output_range = float(finite.max() - finite.min()) if len(finite) else 0
    return torch.allclose(actual, expected, rtol=1e-5, atol=ABSOLUTE_TOLERANCE + tolerance * output_range)


def open_run(options: PlayOptions) -> TrainedRun:
    checkpoint = read_checkpoint(options.run_directory)
    config = read_run_config(options.run_directory, checkpoint)
    script = load_permitted_script(options, config)
    changes = get_env_changes(options, config)
    checkpoint["config"] |= changes
    if script.format_version < config.format_version:
        raise UserError(f"{script.path} is older than the run's format. Give the script of training with --script.")
    if script.format_version > config.format_version:
        entries = {name: value for name, value in checkpoint.items() if not name.endswith("_optimizer")}
        checkpoint = convert_checkpoint(entries, script)
    return TrainedRun(options, script, make_args(script, checkpoint["config"]), checkpoint, bool(changes))


def load_permitted_script(options: RunOptions, config: RunConfig) -> Script:
    check_permissions(options, config)
    if options.script or options.env_id or options.env_wrappers:
        sys.path.append(os.getcwd())  # as in training, module:Name may be in the working directory
    script = load_script(options, config)
    if script.is_ppo != config.is_ppo:
        raise UserError(f"{script.path} has another algorithm than {config.script}, which trained the run. Give that.")
    return script


def get_env_changes(options: PlayOptions, config: RunConfig) -> dict[str, Any]:
    """Another --env-id does not inherit the stored `env_kwargs` or maze."""
    changes: dict[str, Any] = {}
    if options.env_id not in (None, config.env_id):
        changes = {"env_id": options.env_id, "env_kwargs": "{}", "maze_file": "", "maze_text": ""}
    if options.env_kwargs is not None:
        changes["env_kwargs"] = options.env_kwargs
    if options.env_wrappers not in (None, config.env_wrappers):
        changes["env_wrappers"] = list(options.env_wrappers or ())
    return changes
