import io
import json
from pathlib import Path

import pytest
from PIL import Image

from support import make_vec
from wfl_baselines import POLICIES, make_policy
from wfl_experiments.cli import COMMANDS, main
from wfl_experiments.cli.commands import train
from wfl_experiments.cli.commands.compare import Flags
from wfl_experiments.cli.flags import read_flags
from wfl_gym import Scenario
from wfl_gym.episodes import SEED_RANGES, play
from wfl_gym.registration import SCENARIOS


def parse_flags(line):
    return read_flags(Flags, "", "", line.split())


def test_list_names_every_env_and_rule(capsys):
    assert main(["list"]) == 0
    assert {*POLICIES, *(f"wfl/{name}" for name in SCENARIOS)} <= set(
        capsys.readouterr().out.split()
    )


def test_output_survives_a_narrow_encoding(monkeypatch):
    output = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr("sys.stdout", output)
    assert main(["compare", "--env", "wfl/Regression-v0", "--seeds", "2", "--policies", "age"]) == 0
    assert b"hungarian" in output.buffer.getvalue()


@pytest.mark.parametrize("command", COMMANDS)
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert COMMANDS[command] in capsys.readouterr().out


def test_flags_override_a_toml_file(tmp_path):
    (tmp_path / "c.toml").write_text(
        "\ufeffSeeds = 5\nusers = 3\n[settings]\n"
        'dirichlet = "none"\nrounds = 7\n[grid]\nblocks = [1, 2]',
        "utf-8",
    )
    config = parse_flags(
        f"--config {tmp_path}/c.toml --rounds 9 --power_control --fading none --grid hidden=4,8"
    )
    assert config.seeds == 5
    assert config.settings == {
        "users": 3,
        "dirichlet": None,
        "rounds": "9",
        "power_control": True,
        "fading": "none",
    }
    assert [point.variant for point in config.list_sweep_points()][:3] == [
        "blocks=1 hidden=4",
        "blocks=1 hidden=8",
        "blocks=2 hidden=4",
    ]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "--power-control false --perfect_uplink",
            {"power_control": False, "perfect_uplink": True},
        ),
        ("--hidden 128 64", {"hidden_widths": (128, 64)}),
        ("--samples 3 4 --samples=5", {"samples": (3, 4, 5)}),
        (
            "--noise-dbm-per-hz -170 --delay-limit none",
            {"noise_dbm_per_hz": -170, "delay_limit": None},
        ),
        ("--users 2 --max-power 0.1 0.2 --cpu-hz 2e9", {"max_power": (0.1, 0.2), "cpu_hz": 2e9}),
        (
            "--randomize radius=200,800 speed=1,5,log",
            {"randomize": {"radius": (200, 800, "linear"), "speed": (1, 5, "log")}},
        ),
        (
            "--compressor none --extra-observations none",
            {"compressor": None, "extra_observations": None},
        ),
    ],
)
def test_flag_forms_give_the_settings(line, expected):
    scenario = Scenario(**parse_flags(line).settings)
    assert {name: getattr(scenario, name) for name in expected} == expected


def test_grid_values_may_be_specs_or_lists():
    grid = parse_flags("--grid aggregator=a.py:A:x=1,y=2,fedavg samples=[1,2],[3]").grid
    assert grid == {"aggregator": ("a.py:A:x=1,y=2", "fedavg"), "samples": ([1, 2], [3])}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compar", "did you mean 'compare'"),
        ("compare --seed 3", "did you mean '--seeds'"),
        ("compare --seeds", "expected one argument"),
        ("compare --seeds 1 2", "expected one argument"),
        ("compare --env wfl/Linear-v0 --target-accuracy 0.5", "classification"),
        ("report nowhere", "no such file"),
        ("paper --quick --policies hungrian", "did you mean 'hungarian'"),
        ("compare --seeds many", "seeds: should be a valid integer"),
        ("compare --env wfl/Digit-v0", "did you mean 'wfl/Digits-v0'"),
        ("compare --users -3", "users: should be greater"),
        ("compare --grid block=1,2", "did you mean 'blocks'"),
        ("compare --grid blocks", "NAME=VALUE"),
        ("compare --policies hungrian", "did you mean 'hungarian'"),
        ("compare --policies missing.py:P", "no such file"),
        ("compare --policies mine.py", "name the function or class"),
        ("compare --policies oort --reports none", "set reports="),
        ("compare --config missing.toml", "no such file"),
        ("compare --seeds 1000000 --rounds 1000000", "above the limit"),
        ("train --agent unknown --steps 1", "unknown agent"),
        ("train --resume --out nowhere", "no such file"),
        ("watch --gif notes.txt", ".gif"),
    ],
)
def test_invalid_input_gives_one_line_and_status_2(line, message, capsys):
    assert main(line.split()) == 2
    (error,) = capsys.readouterr().err.strip().splitlines()
    assert message in error


def test_missing_extra_names_the_install_command(monkeypatch, capsys):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert main(["train"]) == 2
    assert 'pip install ".[agents]"' in capsys.readouterr().err
    assert main(["compare", "--seeds", "1", "--rounds", "2"]) == 0
    assert "priority" not in capsys.readouterr().out


def test_tune_finds_the_best_of_the_grid_on_training_seeds(tmp_path):
    (tmp_path / "t.json").write_text('{"rankings": {}}')
    line = "tune --env wfl/Regression-v0 --policies age --seeds 4 --rounds 9"
    assert main([*line.split(), "--update", f"{tmp_path}/t.json"]) == 0
    env, specs = (
        make_vec("Regression", 4, rounds=9),
        [f"age:p={p}" for p in POLICIES["age"].grid["p"]],
    )
    best = min(
        specs,
        key=lambda s: play(env, make_policy(s, env), SEED_RANGES["training"][:4]).mean_loss.mean(),
    )
    assert json.loads((tmp_path / "t.json").read_text())["rankings"] == {
        "wfl/Regression-v0": {'none {"rounds": 9}': [best]}
    }


def test_watch_records_a_frame_for_each_round(tmp_path):
    assert main(f"watch --policy age --rounds 3 --gif {tmp_path}/e.gif".split()) == 0
    with Image.open(tmp_path / "e.gif") as gif:
        assert (gif.n_frames, gif.size) == (4, (640, 320))


def test_flag_fixes_a_swept_setting_and_sweeps_a_fixed_one():
    Path("c.toml").write_text("users = 3\n[settings]\nrounds = 7\n[grid]\nblocks = [1, 2]")
    config = parse_flags("--config c.toml --blocks 4 --grid users=5,6 rounds=8,9")
    assert (config.settings, config.grid) == ({"blocks": "4"}, {"users": (5, 6), "rounds": (8, 9)})


def test_policies_of_one_name_are_one_row():
    Path("rate=0.1").mkdir()
    line = "--policies a=age:p=1 age:p=2 a=age:p=3 b=random rate=0.1 runs/rate=2 m.py:P:x=1"
    assert parse_flags(line).policies == (
        *({"a": ["age:p=1", "age:p=3"]}, "age:p=2", {"b": "random"}),
        *("rate=0.1", "runs/rate=2", "m.py:P:x=1"),
    )


def test_train_takes_the_envs_of_a_study_file(monkeypatch):
    configs = []
    monkeypatch.setattr(train, "_train_with_progress", lambda *call: configs.append(call[:2]))
    Path("study.toml").write_text(
        'env = "wfl/Linear-v0"\npolicies = ["age"]\nseeds = 32\nout = "results"\ntarget_loss = 2\n'
        'rounds = 9\n[settings]\nusers = 8\naction = "selection"\n'
        "[grid]\nblocks = [2, 4, 6]\np = [1, 2]"
    )
    Path("training.toml").write_text('agent = "ppo"\nseeds = 3\nout = "run"')
    for flags in ("study.toml --agent ppo", "study.toml --blocks 5", "training.toml"):
        assert main(["train", "--config", *flags.split()]) == 0
    (swept, directory), (fixed, _), (plain, plain_directory) = configs
    assert swept.env == tuple({"id": "wfl/Linear-v0", "blocks": count} for count in (2, 4, 6))
    assert (swept.settings, swept.target_loss) == ({"users": 8, "rounds": 9}, 2)
    assert (swept.seed, swept.num_envs, directory) == (0, 33, Path("runs/ppo-0"))
    assert (fixed.env, fixed.settings["blocks"]) == (("wfl/Linear-v0",), "5")
    assert (plain.seed, plain_directory) == (3, Path("run/seed-3"))
