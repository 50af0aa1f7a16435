import numpy as np
import pytest

from comparison_support import REGRESSION, assert_same_episodes, run_policies
from support import collect_episode, make
from wfl_baselines import Rule, make_policy
from wfl_experiments import compare
from wfl_gym import match


def weight_by_samples(observation, exponent=1.0):
    return match(observation["samples"] ** exponent, observation["success"])


class FailingRule(Rule):
    def choose(self, observation):
        if (observation["log_sinr"][:, 0, 0] > 1.5).any():
            raise RuntimeError("too close")
        return np.tile(np.arange(9), (len(observation["samples"]), 1))


@pytest.mark.parametrize(
    ("option", "is_at_target"),
    [
        ({"target_loss": 2.0}, lambda info: info["loss"] <= 2),
        ({"target_accuracy": 0.4}, lambda info: info["accuracy"] >= 0.4),
    ],
)
def test_metrics_equal_those_of_a_plain_loop(option, is_at_target):
    results = compare("wfl/DigitsNonIID-v0", ["random"], seeds=3, rounds=20, **option)
    env = make("DigitsNonIID", rounds=20, test_every_round=True)
    rows = results.get_episodes().query("policy == 'random'")
    assert rows["reached_target"].any()
    for row in rows.to_dict("records"):
        steps = collect_episode(env, make_policy("random", env, row["seed"]), row["seed"])[1:]
        infos = [info for _, _, info in steps]
        loss, energy, delay = (np.array([i[k] for i in infos]) for k in ("loss", "energy", "delay"))
        packets = sum(info["received"] for info in infos)
        round_count = next((t + 1 for t, info in enumerate(infos) if is_at_target(info)), None)
        expected = {
            "final_loss": loss[-1],
            "mean_loss": loss.mean(),
            "accuracy": infos[-1]["accuracy"],
            "energy": energy.sum(),
            "episode_return": sum(reward for _, reward, _ in steps),
            "fairness": packets.mean() ** 2 / (packets**2).mean(),
            "packets_received": packets.sum(),
            "feasible_fraction": (steps[0][0]["success"] > 0).any(axis=1).mean(),
            "rounds_to_target": round_count or np.inf,
            "joules_to_target": energy[:round_count].sum() if round_count else np.inf,
            "seconds_to_target": delay[:round_count].sum() if round_count else np.inf,
        }
        assert {key: row[key] for key in expected} == pytest.approx(expected)


def test_diverged_episodes_are_counted_and_reach_no_target():
    results = compare(REGRESSION, ["random"], seeds=4, learning_rate=30, target_loss=0.01)
    summary = results.cells[0]["random"]
    assert (summary.diverged, summary.reached_target) == (4, 0)
    assert summary.means["final_loss"].value == 100
    assert summary.means["mean_loss"].value > 95
    assert summary.to_target["rounds_to_target"] == np.inf


def test_oracle_baselines_keep_their_role_when_renamed():
    policies = {"ideal": "all-users", "greedy": "look-ahead"}
    results = compare("wfl/DigitsNonIID-v0", policies, seeds=4, rounds=15, reports="none")
    point = results.cells[0]
    assert point["greedy"].differences["mean_loss"].high < 0
    assert "greedy (privileged)" in str(results)
    assert "ideal (oracle)" in str(results)
    assert point["ideal"].gap_closed is None
    assert point["ideal"].means == point["all-users"].means
    assert "energy" not in point["ideal"].means


def test_failing_policy_is_named_with_its_seeds_and_the_others_finish():
    results = compare(REGRESSION, [FailingRule, "random"], seeds=8, rounds=3)
    env = make("Regression")
    expected = [seed for seed in range(8) if env.reset(seed=seed)[0]["log_sinr"][0, 0] > 1.5]
    assert 0 < len(expected) < 8
    assert [failure.seed for failure in results.failures] == expected
    assert "FailingRule failed on wfl/Regression-v0, seed" in str(results)
    assert "RuntimeError: too close" in str(results)
    assert {s.policy for s in results.cells[0].ranking} == {"hungarian", "random", "all-users"}
    assert len(results.get_episodes()) == 4 * 8 - len(expected)


def test_grid_sweeps_the_free_parameters_of_listed_policies():
    policies = [{"mine": weight_by_samples}, "age", "age:p=1"]
    results = run_policies(policies, grid={"exponent": [-2, 3], "p": [4]})
    for point, exponent in zip(results.cells, (-2, 3), strict=True):
        fixed = {"mine": lambda o, e=exponent: weight_by_samples(o, e), "age": "age:p=4"}
        expected = run_policies([fixed, "age:p=1"]).cells[0]
        for name in point.rows:
            assert point[name].means["mean_loss"] == expected[name].means["mean_loss"]
    assert results.cells[0]["mine"].means != results.cells[1]["mine"].means
    with pytest.raises(ValueError, match="did you mean 'exponent'"):
        run_policies(policies, grid={"exponnt": [1]})


def test_list_of_runs_is_one_row():
    runs = ["random", "age:p=2", weight_by_samples]
    results = run_policies({"mixed": runs}, add_baselines=True, seeds=8)
    separate = run_policies(runs, seeds=8).get_episodes()["mean_loss"]
    summary = results.cells[0]["mixed"]
    assert [s.policy for s in results.cells[0].ranking].count("mixed") == 1
    assert summary.run_count == 3
    assert summary.means["mean_loss"].value == pytest.approx(separate.mean())
    assert summary.interquartile_mean.value == pytest.approx(np.sort(separate)[6:18].mean())
    assert set(results.get_episodes().query("policy == 'mixed'")["run"]) == {
        "random",
        "age:p=2",
        "2",
    }


def test_glob_of_training_runs_is_one_row(tmp_path, request):
    weights = request.config.rootpath / "tests/release/data/0.1.0/run-priority/best.safetensors"
    for name in ("seed-0", "seed-1"):
        (tmp_path / "runs" / name).mkdir(parents=True)
        (tmp_path / "runs" / name / "best.safetensors").write_bytes(weights.read_bytes())
    options = {"env": "wfl/DigitsNonIID-v0", "seeds": 2, "settings": {"rounds": 2}}
    point = run_policies(["runs/seed-*", {"all": "runs"}, "runs/seed-0"], **options).cells[0]
    assert [point[name].run_count for name in ("runs/seed-*", "all", "runs/seed-0")] == [2, 2, 1]
    assert point["all"].means["mean_loss"].value == point["runs/seed-0"].means["mean_loss"].value
    with pytest.raises(ValueError, match="matches no training run"):
        run_policies(["runs/other-*"], **options)


def test_agent_samples_its_actions_by_the_seed():
    def get_losses(**options):
        return run_policies(["assignment"], **options).get_episodes()["mean_loss"].tolist()

    sampled = get_losses(sample_actions=True)
    assert sampled[2:] == get_losses(sample_actions=True, seeds=1, first_seed=2)
    assert sampled != get_losses()


def test_torch_model_does_not_depend_on_the_batch_size():
    options = {"settings": {"activation": "gelu", "local_steps": 2, "batch_size": 4}, "seeds": 4}
    assert_same_episodes(
        run_policies(["random"], batch=1, **options), run_policies(["random"], **options)
    )


def test_rules_do_not_depend_on_the_batch_size():
    options = {"settings": {"reports": "polled"}, "grid": {"blocks": [3, 5]}, "seeds": 5}
    policies = ["random", "oort", "look-ahead"]
    expected = run_policies(policies, **options)
    assert len(expected.get_episodes()) == 2 * 3 * 5
    assert_same_episodes(run_policies(policies, batch=2, **options), expected)
