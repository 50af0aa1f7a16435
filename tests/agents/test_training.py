import errno
import os
import random
import signal

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import wfl_agents
from support import ROOT, assert_same, collect_episode, make
from wfl_agents.specs.registry import AGENT_SPECS
from wfl_agents.storage.agent_file import read_agent
from wfl_agents.training import UntrainedAgentWarning, train
from wfl_agents.training.env_definitions import resolve_env_definitions
from wfl_experiments.cli import main
from wfl_experiments.cli.commands.train import Flags
from wfl_experiments.cli.flags import read_flags

pytestmark = pytest.mark.filterwarnings("ignore::wfl_agents.training.UntrainedAgentWarning")


def read_last(directory):
    return read_agent(directory / "last.safetensors")


def has_same_weights(*directories):
    first, second = (read_last(directory).tensors for directory in directories)
    return all(torch.equal(first[key], second[key]) for key in first)


@pytest.mark.parametrize("agent", AGENT_SPECS)
def test_every_agent_trains_repeats_resumes_and_loads(agent, tmp_path, make_config, small_settings):
    for name, seed in (("first", 0), ("again", 0), ("other", 1)):
        train(make_config(agent, seed=seed), tmp_path / name)
    assert has_same_weights(tmp_path / "first", tmp_path / "again")
    assert not has_same_weights(tmp_path / "first", tmp_path / "other")
    first = read_last(tmp_path / "first").tensors

    train(make_config(agent, steps=256), tmp_path / "first", resume=True)
    resumed = read_last(tmp_path / "first")
    assert resumed.record["steps"] == 256
    counter = next(key for key in first if key.endswith("/step"))
    assert resumed.tensors[counter] > 1.5 * first[counter]  # Adam's step count continued
    best = read_agent(tmp_path / "first" / "best.safetensors").record["history"][-1]
    assert best["cost"] == min(entry["cost"] for entry in resumed.record["history"])

    env = make("Regression", **small_settings)
    steps = collect_episode(env, wfl_agents.load(tmp_path / "first", env))
    if (action := AGENT_SPECS[agent].action) != "assignment":  # both modes give one schedule
        own = make("Regression", action=action, **small_settings)
        assert_same(collect_episode(own, wfl_agents.load(tmp_path / "first", own)), steps)
    if not (AGENT_SPECS[agent].any_size or AGENT_SPECS[agent].is_resizable):
        with pytest.raises(ValueError, match="trained with users=4, not 5"):
            wfl_agents.load(tmp_path / "first", make("Regression", **small_settings | {"users": 5}))


def test_assignment_learns_the_papers_objective_from_reward_alone(
    tmp_path, make_config, small_settings
):
    changes = {
        "objective": "expected_samples",
        "steps": 10_000,
        "num_envs": 128,
        "validation_seeds": 64,
    }
    changes |= {"algorithm": {"n_steps": 2, "batch_size": 128, "gamma": 0, "learning_rate": 5e-3}}
    train(
        make_config(
            "assignment", settings=small_settings | {"rounds": 1}, evaluate_every=10_000, **changes
        ),
        tmp_path,
    )
    first, final = (entry["cost"] for entry in read_last(tmp_path).record["history"])
    assert final < 1.02 < first


def test_assignment_scores_given_actions_as_it_sampled_them():
    env = make("Digits", users=6)
    agent = wfl_agents.load("assignment", env)
    batch = {key: value[None].repeat(50, axis=0) for key, value in env.reset(seed=0)[0].items()}
    inputs = torch.tensor(agent.spec.encode(batch)).double()
    actions, _, drawn = agent.policy(inputs)
    torch.testing.assert_close(agent.policy.evaluate_actions(inputs, actions.float())[1], drawn)


def test_ctrl_c_saves_and_the_command_line_resumes(tmp_path, make_config):
    def interrupt(steps, evaluation):
        if steps == 88:
            os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        train(make_config("priority", steps=10**6), tmp_path, progress=interrupt)
    assert read_last(tmp_path).record["steps"] == 88
    assert main(["train", "--resume", "--out", str(tmp_path), "--steps", "150"]) == 0
    assert read_last(tmp_path).record["steps"] == 152
    for name in ("agent", "hungarian", "best_rule"):
        curves = EventAccumulator(str(tmp_path / "tensorboard" / "validation" / name)).Reload()
        assert [point.step for point in curves.Scalars("Regression-v0/mean_loss")] == [
            0,
            64,
            88,
            152,
        ]


def test_a_run_is_never_overwritten_or_mixed(tmp_path, make_config):
    train(make_config("ppo"), tmp_path)
    with pytest.raises(FileExistsError, match="--resume"):
        train(make_config("ppo"), tmp_path)
    with pytest.raises(ValueError, match="trained with seed=0"):
        train(make_config("ppo", seed=1), tmp_path, resume=True)
    with pytest.raises(ValueError, match="did you mean 'gamma'"):
        train(make_config("ppo", algorithm={"gama": 1}), tmp_path / "new")


@pytest.mark.parametrize(
    "recipe", sorted((ROOT / "agents" / "recipes").iterdir()), ids=lambda p: p.stem
)
def test_recipes_are_valid(recipe):
    flags = read_flags(Flags, "", "", ["--config", str(recipe)])
    definitions = resolve_env_definitions(flags, AGENT_SPECS[flags.agent].action)
    assert flags.num_envs % len(definitions) == 0


def test_second_run_cannot_use_a_locked_directory(tmp_path, make_config):
    def start_second_run(steps, evaluation):
        with pytest.raises(FileExistsError, match="in use by another run"):
            train(make_config(steps=256), tmp_path, resume=True)

    train(make_config(steps=8), tmp_path, progress=start_second_run)
    assert read_last(tmp_path).record["steps"] == 64


def test_training_neither_reads_nor_changes_the_callers_state(tmp_path, make_config):
    def get_generator_states():
        return random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()  # noqa: NPY002

    train(make_config(), tmp_path / "default")
    torch.manual_seed(5), random.seed(5), np.random.seed(5)  # noqa: NPY002
    expected_states = get_generator_states()
    torch.set_default_dtype(torch.float64)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.inference_mode(), torch.autocast("cpu"):
            train(make_config(), tmp_path / "modified")
            assert torch.is_inference_mode_enabled()
        assert torch.get_default_dtype() == torch.float64
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_float32_matmul_precision("highest")
    assert_same(get_generator_states(), expected_states)
    assert has_same_weights(tmp_path / "default", tmp_path / "modified")


@pytest.mark.parametrize("successful_writes", range(4))
def test_full_disk_is_named_and_the_run_continues(
    successful_writes, tmp_path, make_config, monkeypatch
):
    results = iter([None] * successful_writes)

    def fsync(descriptor):
        if next(results, "full"):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(OSError, match="No space") as error:
            train(make_config(), tmp_path)
    assert error.value.filename.startswith(str(tmp_path))
    best_path = train(make_config(), tmp_path, resume=(tmp_path / "last.safetensors").exists())
    record = read_last(tmp_path).record
    assert record["steps"] == 128
    best_cost = read_agent(best_path).record["history"][-1]["cost"]
    assert best_cost <= min(entry["cost"] for entry in record["history"])


def test_untrained_best_checkpoint_is_reported(tmp_path, make_config, capsys):
    with pytest.warns(UntrainedAgentWarning):
        train(make_config(algorithm={"n_steps": 8, "batch_size": 32, "learning_rate": 0}), tmp_path)
    assert main(["train", "--resume", "--out", str(tmp_path)]) == 0
    assert "the untrained network" in capsys.readouterr().out


def test_initial_weights_are_fine_tuned_or_refused(tmp_path, make_config, small_settings):
    algorithm = {"n_steps": 8, "batch_size": 32, "learning_rate": 0}
    train(make_config("pointer", initial_weights="pointer", algorithm=algorithm), tmp_path / "run")
    scenario = make("Regression", **small_settings).scenario
    shipped = read_agent(wfl_agents.get_agent_path("pointer", scenario)).tensors
    trained = read_last(tmp_path / "run").tensors
    kept = {key: value for key, value in shipped.items() if ".heads." not in key}
    assert all(torch.equal(trained[key], value) for key, value in kept.items())
    with pytest.raises(ValueError, match="holds a pointer agent whose layers do not fit agent=ppo"):
        train(make_config(initial_weights=str(tmp_path / "run")), tmp_path / "other")


def test_seeds_flag_trains_and_resumes_one_run_for_each_seed(tmp_path, make_config):
    train(make_config(seed=2), tmp_path / "expected")
    command = "train --agent ppo --env wfl/Regression-v0 --users 4 --blocks 2 --rounds 5 "
    command += "--reports polled --steps 128 --num-envs 8 --validation-seeds 4 "
    command += "--algorithm n_steps=8 batch_size=32 --seeds 0 1"
    assert main([*command.split(), "--out", str(tmp_path)]) == 0
    assert main(["train", "--resume", "--out", str(tmp_path), "--seeds", "0", "1", "2"]) == 0
    assert has_same_weights(tmp_path / "seed-2", tmp_path / "expected")
    assert not has_same_weights(tmp_path / "seed-0", tmp_path / "seed-1")


def test_sampled_actions_follow_the_torch_seed():
    env = make("DigitsNonIID", rounds=5)
    agent = wfl_agents.load("priority", env, deterministic=False)
    losses = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        losses.append(collect_episode(env, agent)[-1][2]["loss"])
    assert losses[0] == losses[1] != losses[2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"device": "cuda:99"}, 'device="cuda:99", but torch finds'),
        ({"policy_kwargs": {"activation_fn": "Relu"}}, "did you mean 'ReLU'"),
        ({"policy_kwargs": {"depth": 2}}, "unexpected keyword argument 'depth'"),
        ({"wrappers": wfl_agents.OneBlockPerStep}, "the env's own action space"),
        ({"agent": int}, "a subclass of wfl_agents.AgentSpec"),
        ({"agent": "shared-ppo", "settings": {"action": "assignment"}}, 'action="priority"'),
        ({"env": ["wfl/Regression-v0", {"id": "wfl/Regression-v0", "users": 5}]}, "sizes"),
    ],
)
def test_invalid_config_is_named(changes, message, tmp_path, make_config):
    with pytest.raises(ValueError, match=message):
        train(make_config(**changes), tmp_path)
