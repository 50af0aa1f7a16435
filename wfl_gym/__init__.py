"""Gymnasium environments for scheduling federated learning over a wireless uplink.

Importing this package registers the ids.
"""

import importlib
from typing import TYPE_CHECKING, Any

from wfl_gym.components.control import Control
from wfl_gym.placement import Placement, place_functions
from wfl_gym.registration import BENCHMARK_IDS, IDS, make_scenario, register_envs
from wfl_gym.scenario import Scenario
from wfl_gym.state import Schedule, State, Transition, UplinkResult
from wfl_gym.utils.errors import require_extra

if TYPE_CHECKING:
    from wfl_gym.components.base import Component
    from wfl_gym.extra_observations import ExtraObservation
    from wfl_gym.learning import theory
    from wfl_gym.learning.aggregation import Aggregator
    from wfl_gym.learning.compression import Compressor
    from wfl_gym.learning.corruption import Corruption
    from wfl_gym.learning.personalization import Personalization, TrainingUsers
    from wfl_gym.learning.server_optimizers import ServerOptimizer
    from wfl_gym.learning.updates import ClientUpdates, UserModels
    from wfl_gym.matching import match
    from wfl_gym.radio.channels.base import Channel, ChannelEffect
    from wfl_gym.radio.channels.path_loss import PathLoss
    from wfl_gym.radio.links.query import LinkQuery
    from wfl_gym.radio.links.request import LinkRequest
    from wfl_gym.radio.multiple_access import MultipleAccess
    from wfl_gym.radio.multiple_access.allocators import BandwidthAllocator
    from wfl_gym.radio.power import link_at_power, links_at_share
    from wfl_gym.radio.retransmission import Retransmission
    from wfl_gym.rewards import RewardFunction
    from wfl_gym.timing import Timing

__all__ = [
    "BENCHMARK_IDS",
    "IDS",
    "Aggregator",
    "BandwidthAllocator",
    "Channel",
    "ChannelEffect",
    "ClientUpdates",
    "Component",
    "Compressor",
    "Control",
    "Corruption",
    "ExtraObservation",
    "LinkQuery",
    "LinkRequest",
    "MultipleAccess",
    "PathLoss",
    "Personalization",
    "Placement",
    "Retransmission",
    "RewardFunction",
    "Scenario",
    "Schedule",
    "ServerOptimizer",
    "State",
    "Timing",
    "TrainingUsers",
    "Transition",
    "UplinkResult",
    "UserModels",
    "link_at_power",
    "links_at_share",
    "make_scenario",
    "match",
    "parallel_env",
    "place_functions",
    "theory",
]

# These need numba or SciPy, which are slow to import.
_LAZY_MODULES = {
    "Aggregator": "learning.aggregation",
    "BandwidthAllocator": "radio.multiple_access.allocators",
    "Channel": "radio.channels.base",
    "ChannelEffect": "radio.channels.base",
    "ClientUpdates": "learning.updates",
    "Component": "components.base",
    "Compressor": "learning.compression",
    "Corruption": "learning.corruption",
    "ExtraObservation": "extra_observations",
    "LinkQuery": "radio.links.query",
    "LinkRequest": "radio.links.request",
    "MultipleAccess": "radio.multiple_access",
    "PathLoss": "radio.channels.path_loss",
    "Personalization": "learning.personalization",
    "Retransmission": "radio.retransmission",
    "RewardFunction": "rewards",
    "ServerOptimizer": "learning.server_optimizers",
    "Timing": "timing",
    "TrainingUsers": "learning.personalization",
    "UserModels": "learning.updates",
    "link_at_power": "radio.power",
    "links_at_share": "radio.power",
    "match": "matching",
}


def __getattr__(name: str) -> Any:
    if name == "theory":
        return importlib.import_module("wfl_gym.learning.theory")
    if name in _LAZY_MODULES:
        return getattr(importlib.import_module(f"wfl_gym.{_LAZY_MODULES[name]}"), name)
    raise AttributeError(f"module 'wfl_gym' has no attribute {name!r}")


def parallel_env(env_id: str, agents: str = "stations", **settings: Any) -> Any:
    """A PettingZoo `ParallelEnv` of `env_id`, whose `agents` are its "stations" or its "users"."""
    require_extra("multi-agent", "parallel_env", "pettingzoo")
    module = importlib.import_module("wfl_gym.envs.parallel")
    return module.WirelessFLParallelEnv(env_id, agents, **settings)


register_envs()
