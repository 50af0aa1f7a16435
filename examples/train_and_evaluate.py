"""Train an agent briefly, and evaluate it on test seeds. `wfl train` does the first half."""

import sys
import tempfile

from wfl_agents.config import TrainingConfig
from wfl_agents.training import train
from wfl_experiments import compare

STEPS = int(sys.argv[1]) if len(sys.argv) > 1 else 4000

with tempfile.TemporaryDirectory() as output_directory:
    config = TrainingConfig(env="wfl/DigitsNonIID-v0", steps=STEPS, validation_seeds=4)
    agent = train(config, output_directory)
    print(compare("wfl/DigitsNonIID-v0", [{"my agent": agent}, "best-rule"], seeds=8))
