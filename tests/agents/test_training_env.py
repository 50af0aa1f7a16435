import numpy as np
import pytest
import torch

import wfl_agents
from support import assert_same, collect_episode, get_id, make, make_vec
from wfl_agents.architecture import resolve_architecture
from wfl_agents.training import train
from wfl_agents.training.env import create_training_envs
from wfl_agents.training.env_definitions import resolve_env_definitions

pytestmark = pytest.mark.filterwarnings("ignore::wfl_agents.training.UntrainedAgentWarning")
SIZES = [
    {"id": "wfl/DigitsNonIID-v0", "users": 9, "blocks": 2},
    {"id": "wfl/Regression-v0", "users": 5, "blocks": 4},
]


def make_training_env(config):
    architecture = resolve_architecture(config.agent, {})
    definitions = resolve_env_definitions(config, architecture.spec_class.action)
    return create_training_envs(config, architecture, definitions)[0]


@pytest.mark.parametrize("name", ["priority", "assignment"])
def test_padding_does_not_change_a_cells_schedules(name, make_config):
    env = make_training_env(make_config(name, env=SIZES))
    agents = [wfl_agents.load(name, group.env) for group in env.groups]
    inputs = env.reset()
    for _ in range(4):
        tensors = torch.utils._pytree.tree_map(lambda x: torch.tensor(x).double(), inputs)
        with torch.no_grad():
            outputs = agents[0].policy._predict(tensors, deterministic=True).numpy()
        for group, agent, output in zip(env.groups, agents, np.split(outputs, 2), strict=True):
            actions = group.spec.decode(group.observation, group.spec.unpad_output(output))
            assert_same(actions, agent(group.observation))
        inputs = env.step(outputs)[0]


@pytest.mark.parametrize("name", wfl_agents.SHIPPED)
def test_any_size_agents_train_on_mixed_sizes_with_power_control(
    name, make_config, small_settings, tmp_path
):
    settings = small_settings | {"power_control": True, "randomize": {"radius": (200, 400)}}
    path = train(make_config(name, env=SIZES, settings=settings), tmp_path)
    env = make("Digits", **settings)
    infos = [info for _, _, info in collect_episode(env, wfl_agents.load(path, env))]
    assert any(info["transmitted"].any() for info in infos)
    assert not any(info["duplicates"] for info in infos)


@pytest.mark.parametrize("name", ["NOMA", "MultiCell", "AirComp", "Async", "Compression"])
@pytest.mark.parametrize("agent", ["priority", "assignment", "sac"])
def test_agents_train_on_every_kind_of_radio(agent, name, make_config, tmp_path):
    config = make_config(agent, env=get_id(f"Digits{name}"), settings={"rounds": 3}, steps=24)
    path = train(config, tmp_path)
    env = make(f"Digits{name}", rounds=3, action="priority" if agent == "sac" else "assignment")
    assert any(
        info["transmitted"].any() for _, _, info in collect_episode(env, wfl_agents.load(path, env))
    )


def test_truncated_episode_gives_its_last_input(make_config):
    env = make_training_env(
        make_config(wrappers="gymnasium.wrappers:TimeLimit:max_episode_steps=2")
    )
    env.reset()
    for _ in range(2):
        inputs, _, dones, infos = env.step(np.zeros((8, 2), int))
    assert dones.all()
    assert not inputs["progress"].any()
    assert infos[0]["TimeLimit.truncated"]
    assert infos[0]["terminal_observation"]["progress"] == pytest.approx(2 / 5)


def test_training_masks_equal_the_envs(make_config):
    env = make_training_env(make_config("maskable-ppo", settings={}))
    env.reset()
    assert_same(np.stack(env.env_method("action_masks")), env.groups[0].env.action_masks())
    assert env.action_masks().shape == make_vec("Regression", 8).action_masks().shape
