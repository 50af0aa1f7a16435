"""Write docs/results.md: the leading policies on the `wfl/…` ids, on test seeds.

Episodes are stored under results/leaderboards, so a second run plays only what is new. The MNIST
case needs `WFL_DATA_DIR` or a download.
"""

import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
from sklearn.datasets import load_diabetes

from untrained import write_untrained_pointer
from wfl_baselines import find_best_rule
from wfl_experiments import statistics
from wfl_experiments.comparison.config import ComparisonConfig
from wfl_experiments.comparison.runner import run_comparison

ROOT = Path(__file__).parents[1]
OUTPUT_DIRECTORY = ROOT / "results" / "leaderboards"
CSV_PATH = OUTPUT_DIRECTORY / "diabetes.csv"
INTRODUCTION = """# Leaderboards

`python benchmarks/leaderboards.py` writes this page. [The benchmark](benchmark.md) ranks schedulers
under a tuned server. These ids use plain FedAvg unless a row says otherwise, and their order
[depends on the server](algorithms.md#aggregators-against-schedulers).

Each figure is the mean training loss on the test seeds from 0. `pointer` is the one
[shipped network](agents.md) in every row, and "untrained" is that network with random weights. Δ is
`pointer`'s paired difference from the reference, with its 95% interval: a negative one is a lead.
`all-users` is an oracle that receives every update. `wfl compare --env ID --policies rules` ranks
every rule.
"""
BASELINES = ("round-robin", "random-priority", "hungarian")


class Case(NamedTuple):
    name: str
    settings: dict[str, Any] = {}  # noqa: RUF012
    policies: tuple[str, ...] = ()
    reference: str | None = None  # by default, the shipped ranking's best rule
    seed_count: int = 256

    def __str__(self) -> str:
        shown = {k: v.name if isinstance(v, Path) else v for k, v in self.settings.items()}
        return ", ".join([self.name, *(f"{k}={v}" for k, v in shown.items())])


DYNAMIC_IDS = ("DigitsNonIID-v0", "DigitsFading-v0", "DigitsMobility-v0", "DigitsBattery-v0")
UPLINKS = ("Compression-v0", "NOMA-v1", "MultiCell-v1", "Async-v1", "AirComp-v0", "UMa-v0")
DIGITS_CASES = [
    Case("Digits-v0", policies=("all-users", "hungarian")),
    Case(DYNAMIC_IDS[0], policies=("all-users", "planner", *BASELINES)),
    *(Case(name, policies=("planner",)) for name in DYNAMIC_IDS[1:]),
    Case(DYNAMIC_IDS[3], {"power_control": True}, reference="lyapunov:growth=1,price=1,p=1"),
    *(Case(name, {"reports": x}) for x in ("received", "none") for name in DYNAMIC_IDS[::3]),
    *(Case(f"Digits{name}") for name in UPLINKS),
    Case("MNISTNonIID-v0", reference="residual-matching:gain=0.5,p=0,repeats=16", seed_count=16),
]
SERVERS = [
    {"server_optimizer": "adam:learning_rate=0.03"},
    *({"aggregator": name} for name in ("mifa", "fedstale", "inverse-probability")),
    {"aggregator": "fednova", "local_steps": 2},
    {"aggregator": "scaffold", "packet_bits": 318_080},
    *({"aggregator": name} for name in ("median", "trimmed-mean")),
    *({"server_optimizer": name} for name in ("momentum", "yogi", "adagrad")),
]
CSV_SETTINGS = {"dataset": CSV_PATH, "target_column": "target", "task": "regression"}
OTHER_CASES = [
    Case("Regression-v0", {}, ("round-robin", "hungarian"), "random-priority"),
    Case("Popularity-v0", {}, ("round-robin", "hungarian"), "random-priority"),
    Case("Regression-v0", CSV_SETTINGS | {"reports": "polled"}, (), "random-priority"),
    Case("Regression-v0", {"reports": "polled"}, (), "random-priority"),
    Case("Crowd-v0", {}, (), "random-priority", 8),
    *(Case(DYNAMIC_IDS[0], each, ("round-robin",), "random-priority", 64) for each in SERVERS[:2]),
    *(Case(DYNAMIC_IDS[0], each, (), "random-priority", 64) for each in SERVERS[2:]),
]
SECTIONS = {
    "## Against the best tuned rule\n\nMNIST ran on a 5,000-image subset of the training set.": (
        DIGITS_CASES
    ),
    "## Against `random-priority`\n\nThe CSV file is scikit-learn's diabetes data. `scaffold` has "
    "half the model's bits, since it sends two vectors.": OTHER_CASES,
}


def evaluate_policy(case: Case, policy: str) -> dict[str, Any]:
    """The policy's metrics, with one value for each seed."""
    path = write_untrained_pointer(OUTPUT_DIRECTORY) if policy == "untrained" else None
    config = ComparisonConfig(
        env=f"wfl/{case.name}",
        settings=case.settings,
        policies=[{policy: path or policy}],
        seeds=case.seed_count,
        test_every=10**6,
        out=OUTPUT_DIRECTORY / re.sub(r"[^\w.=-]", "_", f"{case} {policy}"),
    )
    results = run_comparison(config, write_report=False, add_baselines=False)
    if results.failures:
        sys.exit(f"{policy} failed on {case}: {results.failures[0].error}")
    return results.cells[0].metrics[policy]


def find_reference(case: Case) -> str:
    if case.reference:
        return case.reference
    return find_best_rule(gymnasium.make(f"wfl/{case.name}", **case.settings).unwrapped.scenario)


def measure_case(case: Case) -> dict[str, str]:
    name = find_reference(case)
    reference, pointer = (evaluate_policy(case, policy) for policy in (name, "pointer"))
    row = {"case": str(case), "seeds": str(case.seed_count)}
    if name != "random-priority":
        row["rule"] = f"`{name.partition(':')[0]}`"
    row["reference"] = f"{reference['mean_loss'].mean():.4f}"
    row["`pointer`"] = f"{pointer['mean_loss'].mean():.4f}"
    row["Δ"] = f"{statistics.mean(pointer['mean_loss'] - reference['mean_loss']):+.4f}"
    if "accuracy" in pointer:
        accuracies = (f"{each['accuracy'].mean():.1%}" for each in (reference, pointer))
        row["their final accuracy"] = ", ".join(accuracies)
    for policy in ("untrained", *case.policies):
        column = policy if policy == "untrained" else f"`{policy}`"
        row[column] = f"{evaluate_policy(case, policy)['mean_loss'].mean():.4f}"
    print(row, file=sys.stderr, flush=True)
    return row


def format_section(heading: str, cases: list[Case]) -> str:
    rows = [measure_case(case) for case in cases]
    columns = list(dict.fromkeys(key for row in sorted(rows, key=len, reverse=True) for key in row))
    lines = [columns, ["---"] * len(columns), *([row.get(k, "") for k in columns] for row in rows)]
    return f"{heading}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def write_diabetes_csv() -> None:
    OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    load_diabetes(as_frame=True).frame.to_csv(CSV_PATH, index=False)


if __name__ == "__main__":
    write_diabetes_csv()
    page = "\n".join([INTRODUCTION, *(format_section(*item) for item in SECTIONS.items())])
    (ROOT / "docs" / "results.md").write_text(page, "utf-8")
