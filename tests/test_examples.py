"""The examples and the Python in the docs run as written."""

import collections
import pickle
import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from support import ROOT, make
from wfl_experiments import compare
from wfl_experiments.cli import main
from wfl_experiments.cli.flags import read_flags
from wfl_experiments.comparison.config import ComparisonConfig
from wfl_experiments.comparison.runner import run_comparison

EXPECTED = {
    "aggregation_weights": "loss after 30 rounds",
    "learned_server_step": "first step size",
    "blockage_channel": "| age |",
    "fairness_reward": "return of age",
    "sign_compressor": "| age |",
    "single_file_agent": "mean reward",
    "unbiased_aggregator": "| age |",
    "flower_partitioner": "| age |",
    "minari_dataset": "60 steps; the replay matches: True",
    "optuna_search": "Best of 1 trials",
    "own_model_and_data": "| age |",
    "own_scheduler": "| MyPolicy |",
    "placement": "| true demand |",
    "plain_training_loop": "update 4: mean return",
    "private_updates": "| age |",
    "resnet_cifar": "has 11,181,642 parameters",
    "train_and_evaluate": "| my agent |",
}
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda p: p.stem)
def test_example_prints_expected_text(path, tmp_path, monkeypatch, capsys):
    if path.stem == "flower_partitioner":
        pytest.importorskip("flwr_datasets")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [str(path), "8", *["1"] * (path.stem == "optuna_search")])
    runpy.run_path(str(path), run_name="__main__")
    assert EXPECTED[path.stem] in capsys.readouterr().out


def test_single_file_agent_is_scored_on_other_tasks(tmp_path, monkeypatch):
    path = ROOT / "examples" / "single_file_agent.py"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [str(path), "80", "--num-envs", "2"])
    runpy.run_path(str(path), run_name="__main__")
    for task in ("Bandwidth", "Energy", "NOMA", "AirComp"):
        results = compare(f"wfl-bench/{task}-v0", [f"{path}:Scheduler"], seeds=2, rounds=3)
        assert (results.get_episodes()["episode_return"].abs() > 0).all()


def test_fedscale_trace_is_converted_and_cannot_run_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = str(ROOT / "examples" / "studies" / "convert_fedscale.py")
    monkeypatch.setattr("sys.argv", [path, "trace", "out.npz", "--period", "10", "--rounds", "6"])
    clients = {
        1: {"active": [5, 25], "inactive": [10, 30], "finish_time": 40},
        2: {"active": [0], "inactive": [21], "finish_time": 100},
    }
    Path("trace").write_bytes(pickle.dumps(collections.OrderedDict(clients)))
    runpy.run_path(path, run_name="__main__")
    assert np.load("out.npz")["available"].T.tolist() == [[0, 1, 0, 1, 0, 1], [1, 1, 1, 0, 0, 0]]
    with pytest.raises(ValueError, match="trace_sampling=True"):
        make("Regression", traces="out.npz", users=1, rounds=6)
    Path("trace").write_bytes(pickle.dumps(print))
    with pytest.raises(pickle.UnpicklingError, match=r"builtins\.print"):
        runpy.run_path(path, run_name="__main__")


def test_own_allocator_study_runs_from_its_file(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples" / "studies", tmp_path / "studies"))
    np.savez("fedscale.npz", available=np.random.default_rng(0).random((9, 80)) < 0.5)
    flags = ["--config", "fedscale.toml", "--seeds", "2", "--rounds", "5", "--blocks", "3"]
    results = run_comparison(read_flags(ComparisonConfig, "", "", flags))
    assert not results.failures
    assert results.cells[0]["own_allocator.py:HighLoss"].means["packets_received"].value > 5


def test_readme_code_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    usage, scheduler = find_code_blocks(PAGES[0], "python")
    exec(usage, {})
    assert float(capsys.readouterr().out) > 0.85
    (tmp_path / "mine.py").write_text(scheduler)
    script = "".join(find_code_blocks(PAGES[0], "sh"))
    for command, flags in re.findall(r"wfl (compare|benchmark)([^#\n]*)", script):
        tasks = ["--tasks", "Scarce"] * (command == "benchmark")
        assert main([command, *shlex.split(flags), *tasks, "--seeds", "2"]) == 0
    printed = capsys.readouterr().out
    assert all(name in printed for name in ("pointer", "min-per-released", "mine.py:", "favor2"))


def test_component_examples_do_not_depend_on_worker_count():
    components = {
        "aggregator": "unbiased_aggregator.py:UnbiasedAverage",
        "compressor": "sign_compressor.py:SignCompressor",
        "channel_effects": "blockage_channel.py:Blockage",
        "reward": "fairness_reward.py:FairReward",
    }

    def get_returns(**options):
        results = compare("wfl/DigitsNonIID-v0", ["age"], seeds=4, rounds=5, **options)
        return results.get_episodes()["episode_return"].tolist()

    options = {setting: f"{ROOT}/examples/{spec}" for setting, spec in components.items()}
    default_returns = get_returns()
    for setting, spec in options.items():
        assert get_returns(**{setting: spec}) != default_returns
        assert len(Path(spec.rpartition(":")[0]).read_text().splitlines()) < 30
    assert get_returns(workers=1, **options) == get_returns(workers=2, **options)


def test_wireless_tutorial_draws_its_figures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = ROOT / "docs" / "tutorial-wireless.md"
    exec("".join(find_code_blocks(page, "python")), {})
    for name, language in (("study.py", "python"), ("study.toml", "toml")):
        (tmp_path / name).write_text(*find_code_blocks(page, f'{language} title="{name}"'))
    comparison, report = find_code_blocks(page, "sh")[0].splitlines()
    with monkeypatch.context() as patch:  # `wfl report` draws the same figures below
        patch.setattr("wfl_experiments.Results.write_report", lambda *_: None)
        assert main([*shlex.split(comparison)[1:], "--seeds", "2", "--grid", "blocks=2,4"]) == 0
    assert main(shlex.split(report)[1:]) == 0
    assert "Proposed" in (tmp_path / "figures" / "plots" / "accuracy-vs-blocks.csv").read_text()


def test_readme_links_exist():
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", PAGES[0].read_text("utf-8"))
    assert [target for target in targets if not (ROOT / target).exists()] == []


@pytest.mark.parametrize(
    "page", [p for p in PAGES[1:] if find_code_blocks(p, "python")], ids=lambda p: p.name
)
def test_python_in_docs_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    for block in find_code_blocks(page, "python"):
        exec(block, names)
    assert names.keys() & {"env", "results", "placement"}
