"""Stable-Baselines3 PPO with no bonus.

It imports nothing else of this project, so that it runs in an environment of its own:

    python benchmark/speed/peers/sb3.py --env-id VizdoomMyWayHome-v1 --max-seconds 20
"""

from functools import partial
from typing import Any

import torch
import tyro
from common import CommonArgs, Timer, make_env, run_driver
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import SubprocVecEnv
from torch import nn


class SmallCNN(BaseFeaturesExtractor):
    """Faster than the library's own network, and large enough to solve MyWayHome."""

    def __init__(self, space: Any) -> None:
        super().__init__(space, features_dim=256)
        convolutions = nn.Conv2d(space.shape[0], 16, 4, 4), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()
        self.layers = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(512, 256), nn.LayerNorm(256), nn.ReLU())

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        return self.layers(obs)


class TimerCallback(BaseCallback):
    def __init__(self, timer: Timer) -> None:
        super().__init__()
        self.timer = timer
        self.should_continue = True

    def _on_rollout_start(self) -> None:
        self.should_continue = self.timer.should_continue(self.model.num_timesteps)

    def _on_step(self) -> bool:
        self.timer.returns.extend(float(info["episode"]["r"]) for info in self.locals["infos"] if "episode" in info)
        return self.should_continue


def train(args: CommonArgs, timer: Timer) -> None:
    env_fn = partial(make_env, args.env_id)
    first_seed = args.seed * args.num_envs
    policy_kwargs: dict[str, Any]
    if "MiniGrid" in args.env_id:  # the default MLP, on integer codes
        envs = make_vec_env(env_fn, args.num_envs, first_seed)
        policy = "MlpPolicy"
        policy_kwargs = {"normalize_images": False}
    else:
        envs = make_vec_env(env_fn, args.num_envs, first_seed, vec_env_cls=SubprocVecEnv)
        policy = "CnnPolicy"
        policy_kwargs = {"features_extractor_class": SmallCNN, "net_arch": []}
    model = PPO(
        policy,
        envs,
        policy_kwargs=policy_kwargs,
        n_steps=2048 // args.num_envs,
        batch_size=256,
        n_epochs=3,
        learning_rate=5e-4,
        ent_coef=0.01,
        device=args.device,
    )
    model.learn(2**62, TimerCallback(timer))  # the callback ends the run
    envs.close()


if __name__ == "__main__":
    run_driver(train, tyro.cli(CommonArgs))
