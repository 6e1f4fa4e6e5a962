"""What a CPU can check of running on a GPU.

A tensor on the meta device has no values: reading one is an error, as is combining it with a CPU tensor. So these
tests detect a tensor on the wrong device, and a synchronisation within an update. MiniGrid's sparse layer reads its
input on the CPU by design, so only test_cuda.py covers it.
"""

from unittest.mock import patch

import pytest
import torch
from ppo_helpers import FAMILY_ENV_IDS, SCRIPTS, e3b, make_parts, ride, train_ppo

CASES = [
    (script, family, preset)
    for script in SCRIPTS
    for family, preset in [("vector", "tuned"), ("image", "tuned"), ("image", "paper"), ("minigrid", "paper")]
    if (script, family) != (e3b, "minigrid")
]


@pytest.mark.parametrize("script, family, preset", CASES)
def test_an_update_stays_on_the_device_and_does_not_synchronize(script, family, preset, monkeypatch):
    sizes = dict(num_steps=4, num_minibatches=1, update_epochs=1)
    args, _, agent, bonus, rollout = make_parts(script, env_id=FAMILY_ENV_IDS[family], preset=preset, **sizes)
    transitions = tuple(field.to("meta") for field in rollout.transitions)  # its mask synchronises once a rollout
    monkeypatch.setattr(script.Rollout, "transitions", transitions)
    rollout = script.Rollout(*(field.to("meta") for field in rollout))
    for part in (agent, bonus):
        part.to("meta")
        if hasattr(part, "optimizer"):  # the fused kernel does not support the meta device
            part.optimizer = torch.optim.SGD(part.parameters())
    clip = torch.nn.utils.clip_grad_norm_
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", lambda weights, max_norm, foreach: clip(weights, max_norm))
    # E3B synchronises once a rollout, to find where episodes start.
    intrinsic_reward = rollout.reward if script is e3b else bonus.reward(rollout).detach()
    advantages, returns = script.compute_advantages(rollout, intrinsic_reward, agent, args)
    losses = script.update_agent(agent, rollout, advantages, returns, args) | bonus.update(rollout)
    assert all(tensor.is_meta for tensor in (*losses.values(), *agent.act(rollout.obs[0], rollout.context[0])))


def test_a_checkpoint_from_a_gpu_resumes_on_a_cpu(tmp_path):
    with patch("torch.serialization.location_tag", lambda storage: "cuda:0"):
        train_ppo(ride, tmp_path, "--cuda")
    assert b"cuda:0" in (tmp_path / "checkpoint.pt").read_bytes()
    assert train_ppo(ride, tmp_path, "--resume", "--total-timesteps", "512")["steps"] == 512
