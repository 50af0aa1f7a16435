"""Each release's training runs load, give the released actions, and resume."""

import json
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

import wfl_agents
from wfl_agents.storage.agent_file import read_agent
from wfl_agents.storage.checkpoints import get_policy_weights
from wfl_experiments.cli import main

DATA = Path(__file__).parent / "data"
EXPECTED = {
    path.parent.name: json.loads(path.read_text())
    for path in sorted(DATA.glob("*/expected-actions.json"))
}
parametrize_runs = pytest.mark.parametrize(
    ("release", "run"),
    [
        (release, file.removesuffix("/last.safetensors"))
        for release, expected in EXPECTED.items()
        for file in expected["actions"]
    ],
)


def make_env(release):
    return gymnasium.make(EXPECTED[release]["env"], **EXPECTED[release]["settings"])


def assert_actions(env, agent, expected_actions, seed):
    observation, _ = env.reset(seed=seed)
    for expected in expected_actions:
        assert agent(observation).tolist() == expected
        observation = env.step(expected)[0]
    return observation


@parametrize_runs
def test_stored_agent_gives_its_actions(release, run):
    env, expected, file = make_env(release), EXPECTED[release], f"{run}/last.safetensors"
    agent = wfl_agents.load(DATA / release / file, env)
    assert_actions(env, agent, expected["actions"][file], expected["seed"])


@parametrize_runs
def test_stored_agent_loads_every_tensor(release, run):
    agent = wfl_agents.load(DATA / release / run, make_env(release))
    stored = get_policy_weights(read_agent(DATA / release / run / "best.safetensors").tensors)
    loaded = {name: tensor.float() for name, tensor in agent.policy.state_dict().items()}
    torch.testing.assert_close({name: loaded[name] for name in stored}, stored, rtol=0, atol=0)


@parametrize_runs
def test_stored_run_resumes(release, run, tmp_path, monkeypatch):
    # This skips the rule search.
    monkeypatch.setattr("wfl_agents.training.validation.find_best_rule", lambda *_: "age")
    shutil.copytree(DATA / release / run, tmp_path / run)
    before = read_agent(tmp_path / run / "last.safetensors")
    steps = 2 * before.record["steps"]
    assert main(["train", "--resume", "--out", str(tmp_path / run), "--steps", str(steps)]) == 0

    after = read_agent(tmp_path / run / "last.safetensors")
    assert after.record["steps"] == steps
    assert after.record["history"][: len(before.record["history"])] == before.record["history"]
    assert after.tensors.keys() >= before.tensors.keys()
    counter = next(key for key in before.tensors if key.endswith("/step"))
    assert after.tensors[counter] == 2 * before.tensors[counter]
    assert all(after.tensors[key].shape == value.shape for key, value in before.tensors.items())


class ReleasedReports(gymnasium.ObservationWrapper):
    """The received reports of releases before 0.3.0, which followed the aggregation."""

    def observation(self, observation):
        if observation["progress"] > 0:
            for key in ("user_loss", "residual"):
                observation[key][observation["age"] > 0] = self.previous[key][
                    observation["age"] > 0
                ]
        self.previous = observation
        return observation


@pytest.mark.parametrize(
    "case",
    json.loads((DATA / "0.1.0" / "priority-features.json").read_text()),
    ids=lambda case: case["env"],
)
def test_priority_computes_the_released_actions_and_features(case):
    env = gymnasium.make(case["env"], **case["settings"])
    agent = wfl_agents.load("priority", env)
    if case["settings"].get("reports") == "received":
        env = ReleasedReports(
            gymnasium.make(case["env"], **case["settings"] | {"reports": "polled"})
        )
    observation = assert_actions(env, agent, case["actions"], seed=0)
    features = agent.spec.encode({key: value[None] for key, value in observation.items()})[0]
    np.testing.assert_allclose(features, case["features"], atol=1e-4)
