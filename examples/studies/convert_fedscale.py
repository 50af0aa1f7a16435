"""Convert FedScale's availability trace to a file for the setting `traces`.

    python convert_fedscale.py client_behave_trace fedscale.npz --period 60

The trace is benchmark/dataset/data/device_info/client_behave_trace in SymbioticLab/FedScale.
"""

import argparse
import collections
import itertools
import pickle
from pathlib import Path

import numpy as np


class DataUnpickler(pickle.Unpickler):
    """Loads plain containers only, so that the file cannot run code."""

    def find_class(self, module, name):
        if (module, name) != ("collections", "OrderedDict"):
            raise pickle.UnpicklingError(f"the trace names {module}.{name}; expected only data")
        return collections.OrderedDict


def sample_availability(client, times):
    """Whether `client` is online at `times` (s). As in FedScale, its trace repeats."""
    times = times[:, None] % client["finish_time"]
    return ((client["active"] <= times) & (times <= client["inactive"])).any(axis=1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trace", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--period", type=float, default=60, help="the trace's seconds in a round")
    parser.add_argument("--rounds", type=int, default=2880)
    parser.add_argument("--users", type=int, default=2000, help="the number of clients to keep")
    arguments = parser.parse_args()
    with arguments.trace.open("rb") as file:
        clients = itertools.islice(DataUnpickler(file).load().values(), arguments.users)
    times = arguments.period * np.arange(arguments.rounds)
    available = np.stack([sample_availability(client, times) for client in clients], axis=1)
    np.savez_compressed(arguments.out, available=available)
    print(f"{len(times)} rounds of {available.shape[1]} users, {available.mean():.0%} available")
