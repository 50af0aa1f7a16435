"""The simulator's state, and the records that its stages exchange.

Every array has a leading axis of length B = `num_envs`. U counts users, S stations, C the entries
of an assignment (`Scenario.resource_count`) and P the trainable parameters. Stages write these
arrays in place, so a slice of the state is the state of those envs.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from wfl_gym.utils.arrays import Array, BoolArray, DeviceArray, FloatArray, IntArray, Observation

UNASSIGNED = -1

Record = TypeVar("Record")


class Links(NamedTuple):
    """Links of shape (…, U, C). One that cannot send has power 0 and infinite delay."""

    power: FloatArray
    """The transmit power (W)."""
    error_rate: FloatArray
    """The packet error rate, after any retransmissions."""
    delay: FloatArray
    """The time to download, train and upload once (s)."""
    energy: FloatArray
    """The energy to train and upload once (J)."""
    feasible: BoolArray
    """Whether the link meets the delay and energy limits."""


class Schedule(NamedTuple):
    """A round's transmissions, as the station plans them. A user has at most one."""

    block: IntArray
    """(B, U) The assignment's entry on which each user sends, or −1."""
    power: FloatArray
    """(B, U) The transmit power (W), which is 0 for a user that does not send."""
    error_rate: FloatArray
    """(B, U) The probability of a loss, with interference; 1 for a user that does not send."""
    delay: FloatArray
    """(B, U) The time until the first attempt ends, with interference (s)."""
    energy: FloatArray
    """(B, U) The energy of training and of the first attempt, with interference (J)."""
    compression_level: IntArray
    """(B, U) An index into `Scenario.payload_bits`."""
    bandwidth: FloatArray
    """(B, U) The width of each user's link, in blocks. It is 1 unless the band is divided."""
    duplicate_count: IntArray
    """(B,) The action's entries that named a user again."""
    infeasible_count: IntArray
    """(B,) The users that the action put on an infeasible link."""


class UplinkResult(NamedTuple):
    """The outcome of a round's transmissions. Each array is (B, U)."""

    transmitted: BoolArray
    """Whether the user sent an update."""
    received: BoolArray
    """Whether the station received the user's update."""
    error_rate: FloatArray
    """The probability of a loss, given what the station knew; 1 if no packet was sent.
    In an env whose components never read it, it is conditional on the fading that was drawn."""
    delay: FloatArray
    """The time that the user took (s)."""
    energy: FloatArray
    """The energy that the user spent (J)."""


class Transition(NamedTuple):
    """The outcome of a round."""

    schedule: Schedule
    """The decoded action."""
    controls: dict[str, Array]
    """Each control's values, by its name: (B, `size`), or (B, U) if it is `per_user`."""
    uplink: UplinkResult
    """What was sent and received."""
    previous_loss: FloatArray
    """(B,) The training loss F before the round."""
    loss: FloatArray
    """(B,) F after the round, at most the loss cap."""
    energy: FloatArray
    """(B,) The energy that all users spent, with that of any backhaul or distillation (J)."""
    delay: FloatArray
    """(B,) The round's duration (s)."""
    diverged: BoolArray
    """(B,) Whether F reached the loss cap."""
    terminated: BoolArray
    """(B,) Whether the episode has ended."""
    learning_reward: FloatArray
    """(B,) The reward function's result, if a penalty is set."""
    reward: FloatArray
    """(B,) `learning_reward` less the energy and delay penalties."""
    previous_personal_loss: FloatArray | None = None
    """(B, U) `personal_loss` before the round."""
    personal_loss: FloatArray | None = None
    """(B, U) With `personalization`, each personal model's mean loss on its user's samples, at most
    the loss cap. It is None if the env has only built-in components, and none reads it."""


class EpisodeState(NamedTuple):
    """The identity and the progress of each env's episode."""

    env_indices: IntArray
    """(B,) Each env's index in the whole vector env."""
    keys: IntArray
    """(B,) The key of the episode's random streams."""
    round_index: IntArray
    """(B,) The number of rounds completed."""
    clock: FloatArray
    """(B,) The simulated time (s)."""
    energy_spent: FloatArray
    """(B,) The energy that all users have spent (J)."""
    last_received_round: IntArray
    """(B, U) `round_index` after each user's last received update."""
    settings: dict[str, FloatArray]
    """(B, 1) The values that `randomize` drew, if envs with different values step together."""


class RadioState(NamedTuple):
    """Users' channels and devices for the next round."""

    initial_position: FloatArray
    """(B, U, 2) Metres from the user's home station."""
    position: FloatArray
    """(B, U, 2) Metres from the origin, where station 0 starts."""
    station_position: FloatArray
    """(B, S, 2) Metres from the origin."""
    path_gain: FloatArray
    """(B, U, S) The power gain to each station, before any channel effect."""
    available: BoolArray
    """(B, U) Whether the user is online."""
    sinr: FloatArray
    """(B, U, C) The SINR at full power, as the station knows it."""
    true_sinr: FloatArray | None
    """(B, U, C) The packets' realized SINR, if the station's CSI is late."""
    charge: FloatArray
    """(B, U) The battery's charge (J), which is infinite without a battery."""
    compute_delay: FloatArray
    """(B, U) The time of local training (s)."""
    compute_energy: FloatArray
    """(B, U) The energy of local training (J)."""
    packet_energy: FloatArray
    """(B, U) The part of `compute_energy` that prepares the packet (J)."""
    download_delay: FloatArray
    """(B, U) The time of the model's download (s)."""
    overhead_delay: FloatArray
    """(B, U) The time of the download, of any poll and of local training (s)."""
    block_wait: FloatArray
    """(B, C) The time until earlier uploads have left each entry's block (s)."""
    cpu_hz: FloatArray
    """(B, U) The CPU's highest frequency (Hz)."""
    gain: FloatArray
    """(B, U) The power gain of the downlink."""
    report_delay: FloatArray
    """(B, U) The time of the user's polled report (s), or 0 if it sends none or that is free."""
    report_energy: FloatArray
    """(B, U) The energy of that report (J)."""
    energy_budget: FloatArray
    """(B, U) The energy that the user may spend in this round, after its report (J)."""
    links: Links
    """(B, U, C) The links at the highest power within the budget, P*."""


class ModelState(NamedTuple):
    """The global models, and their losses without the cap."""

    parameters: DeviceArray
    """(B, P) The trainable parameters, flat, in `state_dict` order."""
    initial_learning_rate: FloatArray
    """(B,) The learning rate before any decay."""
    sample_counts: IntArray
    """(B, U) K_i."""
    step_counts: IntArray
    """(B, U) τ_i, the local steps of this round."""
    is_corrupted: BoolArray
    """(B, U) The users that `corrupted_fraction` picked."""
    loss: FloatArray
    """(B,) F."""
    user_loss: FloatArray
    """(B, U) Each user's mean loss, at the model and on the labels that it holds, if there are
    reports."""
    residual: FloatArray
    """(B, U, outputs) Each user's mean of prediction − target, if there are reports."""
    trainer_arrays: dict[str, DeviceArray]
    """The trainer's own arrays, such as cached activations and a model's buffers."""


class State(NamedTuple):
    """All mutable state of an episode."""

    episode: EpisodeState
    radio: RadioState
    model: ModelState
    transition: Transition
    observation: Observation
    pending_reports: Observation
    """The reports that are sent with users' packets, under `reports="received"`."""
    components: dict[str, dict[str, DeviceArray]]
    """Each component's arrays, by its setting's name."""


def map_arrays(function: Callable[[Any], Any], record: Record) -> Record:
    """A record of the same structure, with `function` applied to each array."""
    mapped: Any
    if isinstance(record, tuple):
        mapped = type(record)(*(map_arrays(function, field) for field in record))
    elif isinstance(record, dict):
        mapped = {key: map_arrays(function, value) for key, value in record.items()}
    else:
        mapped = None if record is None else function(record)
    return mapped


def iterate_arrays(record: Any) -> Iterator[Any]:
    if isinstance(record, tuple | dict):
        for field in record.values() if isinstance(record, dict) else record:
            yield from iterate_arrays(field)
    elif record is not None:
        yield record
