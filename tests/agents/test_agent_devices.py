"""Training with `device="cuda"`, on a simulated GPU and on a real one."""

import pytest
import torch
from stable_baselines3.common import base_class, buffers, policies

import wfl_agents
from simulated_gpu import record_synchronizations
from support import collect_episode, make, make_vec
from wfl_agents.storage.agent_file import read_agent
from wfl_agents.training import train


@pytest.mark.filterwarnings("ignore::wfl_agents.training.UntrainedAgentWarning")
@pytest.mark.parametrize("agent", ["pointer", "priority", "assignment", "shared-ppo"])
def test_agent_trains_on_device_and_loads_on_cpu(
    agent, use_gpu, make_config, small_settings, tmp_path, monkeypatch
):
    for module in base_class, buffers, policies:  # SB3 would replace a simulated GPU by the CPU
        monkeypatch.setattr(module, "get_device", torch.device)
    settings = small_settings | {"rounds": 2}
    algorithm = {"n_steps": 2, "n_epochs": 1, "batch_size": 8}
    options = {"steps": 8, "num_envs": 4, "settings": settings, "algorithm": algorithm}
    with use_gpu():
        train(make_config(agent, device="cuda", **options), tmp_path)
    tensors = read_agent(tmp_path / "last.safetensors").tensors
    assert all(tensor.isfinite().all() for tensor in tensors.values())
    assert any(key.endswith("/step") and tensor > 0 for key, tensor in tensors.items())
    env = make("Regression", **settings)
    assert len(collect_episode(env, wfl_agents.load(tmp_path, env))) == 3


@pytest.mark.parametrize("env_name", ["DigitsNonIID", "DigitsNOMA"])
def test_pointer_does_not_synchronize_in_its_loop_over_blocks(env_name, use_gpu):
    counts = []
    for block_count in 2, 5:
        env = make_vec(env_name, 2, blocks=block_count)
        agent = wfl_agents.load("pointer", env)
        inputs = agent.spec.encode(env.reset(seed=0)[0])
        with use_gpu(), torch.no_grad():
            policy = agent.policy.to("cuda")
            tensors = {key: torch.tensor(value, device="cuda") for key, value in inputs.items()}
            with record_synchronizations() as locations:
                assert policy(tensors)[0].device.type == "cuda"
        counts.append(len(locations))
    assert counts[0] == counts[1], locations
