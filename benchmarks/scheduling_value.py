"""Print the tables of what scheduling is worth, in docs/several-models.md.

The server optimizer, for each policy, and the rule are chosen on validation seeds. Every figure is
from test seeds. Arguments name the tables; by default, all are run.
"""

import itertools
import sys
from collections.abc import Iterator
from typing import Any

from tables import Row, print_tables
from wfl_baselines import make_policy
from wfl_baselines.evaluation import create_env
from wfl_experiments import statistics
from wfl_gym import make_scenario
from wfl_gym.episodes import SEED_RANGES, play
from wfl_gym.metrics import Columns

VALIDATION_SEEDS, TEST_SEEDS = SEED_RANGES["validation"][:24], SEED_RANGES["test"][:128]
OPTIMIZERS = [
    *(f"sgd:learning_rate={rate}" for rate in (1, 2, 4)),
    "momentum:learning_rate=0.3",
    *(f"adam:learning_rate={rate}" for rate in (0.03, 0.1, 0.2)),
]
RULES = ["age", "loss-weighted:p=1", "label-balance", "residual-matching"]
CELLS = {"cells": 3, "blocks": 1, "interference": 1e-8, "shards": 1, "shard_groups": 3}


def evaluate_policy(
    settings: dict[str, Any], spec: str, optimizer: str, seeds: range, is_privileged: bool = False
) -> Columns:
    """A privileged rule sees the corrupted users' links as infeasible, and no reports of theirs."""
    scenario = make_scenario("wfl-bench/Scarce-v0", **settings, server_optimizer=optimizer)
    envs = create_env(scenario, len(seeds), threads=1)
    rule = make_policy(spec, envs, seeds)

    def choose_honest_users(observation: Any) -> Any:
        is_honest = ~envs.simulator.state.model.is_corrupted[:, :, None]
        return rule(observation | {k: observation[k] * is_honest for k in ("success", "residual")})

    return play(envs, choose_honest_users if is_privileged else rule, seeds).compute_metrics(seeds)


def tune_policy(
    settings: dict[str, Any], specs: list[str], is_privileged: bool = False
) -> tuple[str, Columns]:
    """The best rule and optimizer as text, and their metrics on the test seeds."""
    metric = settings.get("rank_by", "mean_accuracy")
    spec, optimizer = max(
        itertools.product(specs, OPTIMIZERS),
        key=lambda c: evaluate_policy(settings, *c, VALIDATION_SEEDS, is_privileged)[metric].mean(),
    )
    server = optimizer.replace(":learning_rate=", " ")
    label = f"`{spec.partition(':')[0]}`, {server}" if len(specs) > 1 else server
    return label, evaluate_policy(settings, spec, optimizer, TEST_SEEDS, is_privileged)


def compare_policies(settings: dict[str, Any], specs: list[str]) -> Row:
    metric = settings.get("rank_by", "mean_accuracy")
    results = {
        "`round-robin`": tune_policy(settings, ["round-robin"]),
        "best other rule": tune_policy(settings, specs),
    }
    row = {}
    for name, (label, metrics) in results.items():
        figures = [key for key in (metric, "worst_user_accuracy") if key in metrics]
        row[name] = " / ".join(f"{100 * metrics[key].mean():.1f}" for key in figures)
        row[name] += f" ({label})"
    baseline, best = (100 * metrics[metric] for _, metrics in results.values())
    return row | {"gain": f"{statistics.estimate_difference(best, baseline):+.1f}"}


def compare_shared_models() -> Iterator[Row]:
    """The global model's accuracy (%), averaged over the rounds."""
    cases = {
        "FedAvg": ({}, RULES),
        "FedAvg, 5 local steps": ({"local_steps": 5}, RULES),
        "`feddf`, 5 local steps": ({"local_steps": 5, "aggregator": "feddf"}, RULES),
        "3 cells": (CELLS, ["label-balance", "layered-matching"]),
        "3 cells, `edge_rounds=4`": (
            CELLS | {"edge_rounds": 4},
            ["label-balance", "layered-matching", "edge-matching"],
        ),
    }
    for label, case in cases.items():
        yield {"method": label} | compare_policies(*case)


def compare_personal_models() -> Iterator[Row]:
    """The personal models' final accuracy (%): all users / the worst tenth."""
    for name in ("ditto", "pfedme", "fine-tune", "local"):
        settings = {"personalization": name, "rank_by": "user_accuracy"}
        yield {"method": f"`{name}`"} | compare_policies(settings, RULES)


def compare_corruptions() -> Iterator[Row]:
    """The global model's accuracy (%), averaged over the rounds, with six blocks."""
    aggregators = ("fedavg", "median", "trimmed-mean:fraction=0.25")
    for corruption, aggregator in itertools.product((None, "label-flip", "sign-flip"), aggregators):
        settings = {"blocks": 6, "aggregator": aggregator}
        row = {"corruption": "none", "aggregator": f"`{aggregator.partition(':')[0]}`"}
        privileged = ""
        if corruption:
            settings |= {"corruption": corruption, "corrupted_fraction": 0.2}
            metrics = tune_policy(settings, RULES, is_privileged=True)[1]
            row["corruption"] = f"`{corruption}`"
            privileged = f"{100 * metrics['mean_accuracy'].mean():.1f}"
        yield row | compare_policies(settings, RULES) | {"privileged": privileged}


if __name__ == "__main__":
    tables = [compare_shared_models, compare_personal_models, compare_corruptions]
    print_tables(tables, sys.argv[1:])
