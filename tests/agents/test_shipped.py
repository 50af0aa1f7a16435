import pickle

import gymnasium
import numpy as np
import pytest
import safetensors.torch
import torch

import wfl_agents
from support import assert_same, collect_episode, make, make_vec
from wfl_agents.storage.agent_file import read_agent
from wfl_agents.training.objectives import compute_expected_samples
from wfl_baselines import make_policy
from wfl_gym.episodes import play

WEIGHTS = wfl_agents.get_agent_path("assignment", make("Regression").scenario).parent


@pytest.mark.parametrize("name", wfl_agents.SHIPPED)
@pytest.mark.parametrize("reports", ["none", "polled", "received"])
@pytest.mark.parametrize(
    ("env_name", "settings"),
    [
        ("Regression", {"users": 1}),
        ("DigitsBattery", {"users": 7, "blocks": 11, "power_control": True}),
        ("DigitsMobility", {"users": 40, "observation": "flat"}),
        ("Digits", {"radius": 1e7}),
    ],
)
def test_agents_give_valid_schedules_on_any_size(name, reports, env_name, settings):
    env = make(env_name, reports=reports, rounds=3, **settings)
    infos = [info for _, _, info in collect_episode(env, wfl_agents.load(name, env))]
    assert not any(info["duplicates"] or info["infeasible"] for info in infos)
    assert any(info["transmitted"].any() for info in infos) == ("radius" not in settings)


@pytest.mark.parametrize("reports", ["polled", "received"])
def test_priority_always_schedules_a_single_user(reports):
    env = make("Digits", users=1, radius=50, reports=reports, rounds=10)
    _, *steps = collect_episode(env, wfl_agents.load("priority", env))
    assert all(info["transmitted"].all() for _, _, info in steps)


@pytest.mark.parametrize("name", ["priority", "assignment"])
def test_output_is_permutation_equivariant_and_batch_independent(name):
    env = make_vec("DigitsFading", 16)
    agent, (observation, _) = wfl_agents.load(name, env), env.reset(seed=0)
    order = np.random.default_rng(0).permutation(15)
    for _ in range(4):
        actions = agent(observation)
        shuffled = {k: v if k == "progress" else v[:, order] for k, v in observation.items()}
        assert_same(np.append(order, 15)[agent(shuffled)], actions)
        assert_same(agent({key: value[5] for key, value in observation.items()}), actions[5])
        observation = env.step(actions)[0]


@pytest.mark.parametrize("env_name", ["Digits", "Regression"])
def test_assignment_reaches_99_percent_of_the_hungarians_objective(env_name):
    env = make_vec(env_name, 256)
    observation = env.reset(seed=0)[0]
    agent, best = (
        compute_expected_samples(observation, policy(observation)).mean()
        for policy in (wfl_agents.load("assignment", env), make_policy("hungarian", env))
    )
    assert 0.99 * best <= agent <= best


@pytest.mark.parametrize(
    ("name", "env_name", "settings", "rule"),
    [
        ("pointer", "Popularity", {}, "random-priority"),
        ("pointer", "Regression", {"reports": "polled"}, "random-priority"),
        *(("pointer", name, {}, "best-rule") for name in ("DigitsNonIID", "DigitsBattery")),
        ("priority", "DigitsFading", {}, "best-rule"),
        ("priority", "DigitsBattery", {}, "best-rule"),
    ],
)
def test_shipped_network_beats_a_rule(name, env_name, settings, rule):
    """test_pointer.py has the suite."""
    seeds = range(24 if name == "pointer" else 6)
    env = make_vec(env_name, len(seeds), **settings)
    agent_loss, rule_loss = (
        play(env, policy, seeds).mean_loss.mean()
        for policy in (wfl_agents.load(name, env), make_policy(rule, env, seeds))
    )
    assert agent_loss < rule_loss


@pytest.mark.parametrize("path", sorted(WEIGHTS.iterdir()), ids=lambda path: path.stem)
def test_weights_are_small_and_record_their_recipe(path):
    assert path.stat().st_size < 2**20
    assert f"recipes/{path.stem}.toml" in read_agent(path).record["commands"][0]


def test_corrupt_and_foreign_files_are_rejected_and_never_run(tmp_path):
    class PicklePayload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    original = (WEIGHTS / "assignment.safetensors").read_bytes()
    files = {
        "corrupt": original[:-40],
        "checksum": original[:-1] + bytes([original[-1] ^ 1]),
        "format 9": original.replace(b'"wfl_agent":"1"', b'"wfl_agent":"9"'),
        "not an agent": pickle.dumps(PicklePayload()),
        "holds tensors": safetensors.torch.save({"w": torch.zeros(1)}),
    }
    for message, content in files.items():
        (tmp_path / "agent").write_bytes(content)
        with pytest.raises(ValueError, match=message):
            wfl_agents.load(tmp_path / "agent", make("Regression"))
    assert not (tmp_path / "ran").exists()


def test_incompatible_env_is_named():
    with pytest.raises(ValueError, match='set reports="polled"'):
        wfl_agents.load(WEIGHTS / "priority-polled.safetensors", make("Regression"))
    with pytest.raises(ValueError, match='action="assignment"'):
        wfl_agents.load("priority", gymnasium.make("wfl-flat/Regression-v0"))
    with pytest.raises(ValueError, match="did you mean 'priority'"):
        wfl_agents.load("priorty", make("Regression"))
