"""Running on a real GPU. Without one these tests are skipped, and test_devices.py checks what a CPU can."""

from copy import deepcopy
from importlib import import_module

import any_script
import pytest
import torch
from any_script import A3C, load_checkpoint, make_flags
from ppo_helpers import FAMILY_ENV_IDS, SCRIPTS, e3b, flatten_weights, make_parts, train_ppo

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

CASES = [
    pytest.param(script, env_id, preset, id=f"{script.__name__}-{family}-{preset}")
    for script in SCRIPTS
    for family, env_id in FAMILY_ENV_IDS.items()
    for preset in ("tuned", "paper")
    if (script, family, preset) != (e3b, "minigrid", "paper")  # the paper has no such settings
]


def get_device_types(run_directory, part_name):
    return {tensor.device.type for tensor in load_checkpoint(run_directory)[part_name].values()}


@pytest.mark.parametrize("script, env_id, preset", CASES)
def test_a_gpu_gives_the_bonuses_and_advantages_of_a_cpu(script, env_id, preset, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    args, _, agent, bonus, rollout = make_parts(script, env_id=env_id, preset=preset)
    for weight in (*agent.parameters(), *bonus.parameters()):  # the heads start at 0, which would hide the other layers
        weight.data += 0.03 * torch.randn_like(weight)

    @torch.no_grad()
    def compute_outputs(device):
        device_rollout = script.Rollout(*(field.to(device) for field in rollout))
        reward = deepcopy(bonus).to(device).reward(device_rollout)
        return reward, *script.compute_advantages(device_rollout, reward, deepcopy(agent).to(device), args)

    for actual, expected in zip(compute_outputs("cuda"), compute_outputs("cpu"), strict=True):
        assert actual.is_cuda
        assert (actual.cpu() - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("preset", ["tuned", "paper"])
@pytest.mark.parametrize("env_id", FAMILY_ENV_IDS.values())
def test_a_gpu_gives_the_gradients_of_a_cpu(env_id, preset, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    _, _, agent, _, rollout = make_parts(SCRIPTS[0], env_id=env_id, preset=preset)
    for weight in agent.parameters():
        weight.data += 0.03 * torch.randn_like(weight)

    def compute_weights_after_step(device):
        critic = deepcopy(agent.critic).to(device)
        critic(rollout.obs.to(device), rollout.context.to(device)).square().mean().backward()
        torch.optim.SGD(critic.parameters(), lr=1).step()
        return flatten_weights(critic).cpu()

    expected = compute_weights_after_step("cpu")
    gradient_norm = (expected - flatten_weights(agent.critic)).norm()
    assert (compute_weights_after_step("cuda") - expected).norm() < 1e-3 * gradient_norm


@pytest.mark.parametrize("script, env_id, preset", CASES)
def test_a_ppo_script_trains_on_a_gpu(script, env_id, preset, tmp_path, capsys):
    assert train_ppo(script, tmp_path, "--env-id", env_id, "--preset", preset, "--cuda")["steps"] == 256
    assert get_device_types(tmp_path, "agent") == {"cuda"}
    assert "Device: cuda" in capsys.readouterr().out


@pytest.mark.parametrize("name", any_script.NAMES)
def test_a_run_moves_between_a_gpu_and_a_cpu(name, tmp_path):
    script = any_script.SCRIPTS[name]
    for total_timesteps, flag, device in [(100, "--cuda", "cuda"), (200, "--no-cuda", "cpu"), (300, "--cuda", "cuda")]:
        summary = script.train(script.parse_args([*make_flags(name, tmp_path, total_timesteps), "--resume", flag]))
        assert summary["steps"] == total_timesteps
        assert get_device_types(tmp_path, "bonus" if name == A3C else "agent") == {device}


@pytest.mark.parametrize("name", [any_script.PPO, A3C])
def test_train_restores_the_cuda_generator(name, tmp_path):
    torch.cuda.manual_seed(123)
    expected = torch.cuda.get_rng_state()
    any_script.train_script(name, [*make_flags(name, tmp_path, 40), "--cuda"])
    assert torch.equal(torch.cuda.get_rng_state(), expected)


@pytest.mark.parametrize("name", ["trpo_vime", "trpo_ex2", "a3c_icm"])
def test_a_baseline_trains_its_bonus_on_a_gpu(name, tmp_path):
    baseline = import_module(f"benchmark.baselines.{name}")
    settings = dict(env_id="toy_envs:Lever-v0", env_kwargs='{"shape": [24, 24, 3]}', num_envs=2, num_steps=10)
    for total_timesteps in (200, 400):
        args = baseline.Args(run_dir=str(tmp_path), total_timesteps=total_timesteps, cuda=True, resume=True, **settings)
        assert baseline.train(args)["steps"] == total_timesteps
    assert get_device_types(tmp_path, "bonus") == {"cuda"}
