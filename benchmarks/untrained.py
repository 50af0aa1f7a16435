"""Write results/untrained.safetensors: the shipped `pointer`, with random initial weights."""

from pathlib import Path

import gymnasium
import torch

import wfl_agents
from wfl_agents.storage.agent_file import AgentFile, read_agent, write_agent
from wfl_agents.storage.checkpoints import collect_policy_tensors


def write_untrained_pointer(directory: Path) -> Path:
    path = directory / "untrained.safetensors"
    if not path.exists():
        env = gymnasium.make("wfl-bench/Scarce-v0")
        agent = wfl_agents.load("pointer", env)
        torch.manual_seed(0)
        agent.policy = type(agent.policy)(**agent.policy._get_constructor_parameters())
        record = read_agent(wfl_agents.get_agent_path("pointer", agent.scenario)).record
        record |= {"steps": 0, "history": [], "config": record["config"] | {"steps": 0}}
        directory.mkdir(parents=True, exist_ok=True)
        write_agent(path, AgentFile(record, collect_policy_tensors(agent)))
    return path


if __name__ == "__main__":
    print(write_untrained_pointer(Path("results")))
