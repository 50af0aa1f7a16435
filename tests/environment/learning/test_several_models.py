"""Hierarchy, personalization, distillation and corruption, against plain loops over users."""

import copy
from typing import ClassVar

import numpy as np
import pytest
import scipy.special
import scipy.stats
import torch
from torch import nn

import wfl_gym
from federated_reference import (
    BLOCKS,
    CLASSES,
    HIDDEN,
    INPUTS,
    USERS,
    Clients,
    assert_parameters_close,
    build_torch_model,
    draw_assignment,
    get_parameters,
    make_small_env,
    parse_component,
    play_rounds,
)
from support import assert_same, collect_episode, make, make_vec
from wfl_baselines import make_policy
from wfl_experiments import compare
from wfl_gym.episodes import play
from wfl_gym.hierarchy import EdgeAveraging
from wfl_gym.learning.personal_models import USER_TEST_SIZE, select_user_test_rows
from wfl_gym.learning.trainers.minibatches import draw_minibatch
from wfl_gym.utils.backend import Backend, to_numpy

TRAINERS = ["builtin", "torch"]
MINIBATCHES = {"local_epochs": 1, "batch_size": 6}
CELLS = {"cells": 3, "blocks": 1, "radius": 350.0, "interference": 1e-8, "waterfall_db": -12.0}
COSTS = {"cycles_per_sample": 1e6, "cpu_spread": 0.5}
ALL_BLOCKS, ROUNDS = np.arange(BLOCKS), 9


def make_reset_env(trainer="builtin", **settings):
    env = make_small_env(trainer=trainer, **settings)
    env.reset(seed=0)
    return env


def compute_logits(parameters, features):
    sizes = np.cumsum([HIDDEN * INPUTS, HIDDEN, CLASSES * HIDDEN])
    first, first_bias, second, second_bias = np.split(parameters, sizes)
    hidden = np.tanh(features @ first.reshape(HIDDEN, INPUTS).T + first_bias)
    return hidden @ second.reshape(CLASSES, HIDDEN).T + second_bias


def compute_report(parameters, samples):
    """The mean loss and the mean residual."""
    logs = scipy.special.log_softmax(compute_logits(parameters, samples.features), axis=1)
    one_hot = np.eye(CLASSES)[samples.targets[:, 0].astype(int)]
    return -(logs * one_hot).sum(axis=1).mean(), (np.exp(logs) - one_hot).mean(axis=0)


def compute_training_loss(parameters, clients):
    losses = [compute_report(parameters, samples)[0] for samples in clients.samples]
    return np.average(losses, weights=clients.counts)


def average_models(models, counts):
    """The mean of `models` by user, with the weights `counts`."""
    return np.average(list(models.values()), axis=0, weights=counts[list(models)])


def assert_reports_close(observation, models, clients):
    for user, samples in enumerate(clients.samples):
        loss, residual = compute_report(models[user], samples)
        assert_parameters_close(observation["user_loss"][user], loss)
        assert_parameters_close(observation["residual"][user], residual)


def iterate_rounds(env):
    """Each round's index, action, observation, reward and info. Packets are lost in some."""
    generator, lost_count, received_count = np.random.default_rng(0), 0, 0
    for round_index in range(ROUNDS):
        action = draw_assignment(generator, round_index)
        observation, reward, _, _, info = env.step(action)
        lost_count += (info["transmitted"] & ~info["received"]).sum()
        received_count += info["received"].sum()
        yield round_index, action, observation, reward, info
    assert env.scenario.personalization == "local" or (lost_count and received_count > ROUNDS)


def iterate_minibatches(clients, user, round_index, pass_count=1):
    order, scenario = np.arange(clients.counts[user]), clients.scenario
    arguments = scenario.batch_size or len(order), scenario.local_epochs is not None, clients.key
    for step in range(pass_count * clients.count_steps(user)):
        yield order[slice(*draw_minibatch(order, *arguments, round_index, user, step))].copy()


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize("settings", [{}, MINIBATCHES | {"proximal": 0.5, "momentum": 0.5}])
def test_hierarchy_matches_loop(trainer, settings):
    env = make_reset_env(
        trainer, edge_rounds=3, server_optimizer="sgd:learning_rate=0.8", **CELLS, **settings
    )
    clients, handover_count = Clients(env), 0
    cloud, stations = clients.initial_parameters, np.arange(USERS) % 3
    edges, totals = [cloud] * 3, np.zeros(3)
    for round_index, action, observation, reward, info in iterate_rounds(env):
        loss, held = compute_training_loss(cloud, clients), [edges[s] for s in stations]
        for station, user in enumerate(action):
            if user < USERS and info["received"][user]:
                edges[station] = held[user] + clients.compute_update(held[user], user, round_index)
                handover_count += stations[user] != station
                stations[user] = station
                totals[station] += clients.counts[user]
        if round_index % 3 == 2:
            cloud = cloud + 0.8 * (np.average(edges, axis=0, weights=totals) - cloud)
            edges, totals = [cloud] * 3, np.zeros(3)
        assert_parameters_close(get_parameters(env), cloud)
        assert_parameters_close(reward, loss - compute_training_loss(cloud, clients))
        assert_reports_close(observation, [edges[s] for s in stations], clients)
        assert observation["association"].tolist() == np.eye(3)[stations].tolist()
    assert handover_count


def test_one_edge_round_equals_fedavg():
    """NOMA gives each station several users to average."""
    settings = CELLS | {"cells": 2, "multiple_access": "noma", "blocks": 2, "rounds": 8}

    class OneEdgeRound(EdgeAveraging):
        def check_scenario(self):
            pass

    flat, hierarchical = (
        collect_episode(make_small_env(aggregator=name, **settings))
        for name in ("fedavg", OneEdgeRound)
    )
    assert max(info["received"].sum() for _, _, info in flat) > 2
    for expected, actual in zip(flat, hierarchical, strict=True):
        assert_parameters_close(actual[0]["residual"], expected[0]["residual"])


def test_station_is_that_of_entry_under_noma():
    settings = {"cells": 2, "multiple_access": "noma", "blocks": 2, "waterfall_db": -100.0}
    env = make_reset_env(edge_rounds=2, **CELLS | settings)
    observation, *_, info = env.step([1, 3, 0, USERS, 5, USERS, USERS, 2])
    assert info["received"].sum() == 5
    assert observation["association"].argmax(axis=1).tolist() == [1, 0, 1, 0, 0, 0]


def test_backhaul_costs_time_and_energy_in_cloud_rounds():
    settings = CELLS | {"edge_rounds": 2, "backhaul_delay": 50.0, "backhaul_energy": 2.0}
    env = make_reset_env(**settings)
    for round_index in range(4):
        info, is_cloud_round = env.step(ALL_BLOCKS)[4], round_index % 2
        assert info["delay"] == pytest.approx(info["user_delay"].max() + 50 * is_cloud_round)
        assert info["energy"] == pytest.approx(info["user_energy"].sum() + 6 * is_cloud_round)
    for key, limit in (("delay", {"time_limit": 30.0}), ("energy", {"total_energy_limit": 4.0})):
        env = make_reset_env(**settings, **limit)
        parameters, steps = get_parameters(env), [env.step(ALL_BLOCKS) for _ in range(2)]
        assert [step[2] for step in steps] == [False, True]
        assert sum(step[4][key] for step in steps) == pytest.approx(*limit.values())
        assert_same(get_parameters(env), parameters)


def test_hierarchical_id_has_labels_by_cell_and_a_rule_that_beats_round_robin():
    envs = make_vec("DigitsHierarchical", 4, rounds=10, extra_observations="label_counts")
    counts = envs.reset(seed=0)[0]["label_counts"][0].reshape(-1, 3, 10).sum(axis=0)
    assert (counts > 0).sum() <= 12  # only the two classes on a boundary are in two cells
    rule, baseline = (
        play(envs, make_policy(name, envs), range(4)).mean_loss.mean()
        for name in ("edge-matching", "round-robin")
    )
    assert rule < baseline


def train_personal_model(clients, user, round_index, start, center=0.0, strength=0.0, passes=1):
    model = start
    for rows in iterate_minibatches(clients, user, round_index, passes):
        gradient = clients.compute_gradient(model, user, rows) + strength * (model - center)
        model = model - clients.get_learning_rate(round_index) * gradient
    return model


def train_envelope(clients, user, round_index, start, strength, inner_steps, learning_rate):
    """pFedMe's local model and personal model."""
    local = personal = start
    for rows in iterate_minibatches(clients, user, round_index):
        for _ in range(inner_steps):
            gradient = clients.compute_gradient(personal, user, rows)
            personal = personal - learning_rate * (gradient + strength * (personal - local))
        local = local - clients.get_learning_rate(round_index) * strength * (local - personal)
    return local, personal


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize(
    ("spec", "settings"),
    [
        ("ditto:strength=0.7", {}),
        ("ditto:strength=2", MINIBATCHES | {"learning_rate_decay": 0.9}),
        ("pfedme:strength=2,inner_steps=3,learning_rate=0.1", MINIBATCHES),
        ("pfedme:strength=2,inner_steps=2,learning_rate=0.1", {"local_steps": 2, "batch_size": 5}),
        ("fine-tune:passes=3", MINIBATCHES),
        ("local", MINIBATCHES),
    ],
)
def test_personalization_matches_loop(trainer, spec, settings):
    reward = "loss_decrease:personal=true"
    env = make_reset_env(trainer, personalization=spec, reward=reward, rounds=ROUNDS, **settings)
    clients, options = Clients(env), parse_component(spec)
    name, shared = options.pop("name"), clients.initial_parameters
    personal = [shared] * USERS
    losses = [compute_report(shared, samples)[0] for samples in clients.samples]
    for round_index, _, _, reward, info in iterate_rounds(env):
        local = {}
        for user in range(USERS) if name == "local" else np.flatnonzero(info["transmitted"]):
            arguments = clients, user, round_index
            local[user] = shared + clients.compute_update(shared, user, round_index)
            if name == "pfedme":
                local[user], personal[user] = train_envelope(*arguments, shared, **options)
            elif name != "fine-tune":
                personal[user] = train_personal_model(*arguments, personal[user], shared, **options)
        if local := {user: local[user] for user in np.flatnonzero(info["received"])}:
            shared = average_models(local, clients.counts)
        if name == "fine-tune":
            passes = options["passes"] * (round_index == ROUNDS - 1)
            personal = [
                train_personal_model(clients, user, ROUNDS, shared, passes=passes)
                for user in range(USERS)
            ]
        previous_losses = losses
        losses = [compute_report(*pair)[0] for pair in zip(personal, clients.samples, strict=True)]
        assert_parameters_close(get_parameters(env), shared)
        assert_parameters_close(env.simulator.state.transition.personal_loss[0], losses)
        assert_parameters_close(reward, np.mean(previous_losses) - np.mean(losses))
    assert_parameters_close(to_numpy(env.simulator.personal_models.state.models[0]), personal)
    features, targets = env.simulator.population.test
    for user, rows in enumerate(select_user_test_rows(env.simulator.population, 0)):
        predictions = compute_logits(personal[user], features[rows]).argmax(axis=1)
        assert info["user_accuracy"][user] == (predictions == targets[rows, 0]).mean()


def test_user_test_sets_have_their_users_label_mix():
    env = make("DigitsNonIID")
    env.reset(seed=3)
    population = env.simulator.population
    for user, rows in enumerate(select_user_test_rows(population, 0)):
        labels = population.samples_of(0, user).targets[:, 0].astype(int)
        expected = USER_TEST_SIZE * np.bincount(labels, minlength=10) / len(labels)
        actual = np.bincount(population.test.targets[rows, 0].astype(int), minlength=10)
        assert abs(actual - expected).max() <= 1


class Interpolation(wfl_gym.Personalization):
    def train_users(self, users):
        return (users.train_models(users.personal_models) + users.shared_models) / 2


@pytest.mark.parametrize(
    ("spec", "factor"), [("ditto", 2), ("pfedme:inner_steps=3", 3), (Interpolation, 2)]
)
def test_senders_pay_for_personal_training(spec, factor):
    actual, expected = (
        make_reset_env(**COSTS, **settings).step(ALL_BLOCKS)[4]
        for settings in ({"personalization": spec}, {"local_steps": factor})
    )
    for key in ("user_energy", "user_delay"):
        assert_same(actual[key], expected[key])


def test_fine_tuning_and_local_training_are_paid_for():
    envs = [
        make_reset_env(rounds=1, personalization=spec, **COSTS)
        for spec in (None, "fine-tune:passes=4", "local")
    ]
    plain, tuned, local = (env.step(ALL_BLOCKS)[4] for env in envs)
    radio, cycles = envs[0].simulator.state.radio, 1e6 * Clients(envs[0]).counts
    delay, energy = cycles / radio.cpu_hz[0], 1e-27 * radio.cpu_hz[0] ** 2 * cycles
    assert tuned["user_energy"] == pytest.approx(plain["user_energy"] + 4 * energy)
    assert tuned["energy"] == pytest.approx(plain["energy"] + 4 * energy.sum())
    assert tuned["delay"] == pytest.approx(
        plain["delay"] + max(radio.download_delay[0] + 4 * delay)
    )
    assert local["user_energy"] == pytest.approx(energy)
    assert local["delay"] == pytest.approx(delay.max())
    assert not local["transmitted"].any()


def test_personal_model_is_unchanged_if_deadline_stops_training():
    settings = {"controls": "deadline", "action_format": "dict", "delay_limit": 10.0}
    env = make_reset_env(personalization="ditto", cycles_per_sample=1e8, **settings)
    models = env.simulator.personal_models.state.models[0]
    initial = models.copy()
    # Training takes 0.8, 1.4 and 2 s.
    assert env.step({"assignment": ALL_BLOCKS, "deadline": [1.7]})[4]["transmitted"].sum() == 3
    assert np.flatnonzero((models != initial).any(axis=1)).tolist() == [0, 1]


def test_training_beyond_declared_passes_is_rejected():
    class Unpaid(wfl_gym.Personalization):
        def train_users(self, users):
            return users.train_models(users.personal_models, pass_count=2)

    with pytest.raises(ValueError, match=r"Unpaid.train_users: .* more than the pass_count=1"):
        make_reset_env(personalization=Unpaid).step(ALL_BLOCKS)


def test_comparison_reports_mean_and_worst_tenth_of_users():
    settings = {"personalization": "ditto", "rounds": 3, "hidden": 4}
    results = compare(
        "wfl/DigitsNonIID-v0", ["age"], seeds=2, workers=1, rank_by="user_accuracy", **settings
    )
    row = results.get_episodes().query("policy == 'age' and seed == 0").iloc[0]
    env = make("DigitsNonIID", **settings)
    accuracy = np.sort(collect_episode(env, make_policy("age", env))[-1][2]["user_accuracy"])
    assert row["user_accuracy"] == pytest.approx(accuracy.mean())
    assert row["worst_user_accuracy"] == pytest.approx(accuracy[:2].mean())  # of 15 users
    assert "worst tenth" in str(results)


def distill_by_autograd(student, teachers, features, options):
    model, epochs, temperature = build_torch_model().double(), options.epochs, options.temperature
    nn.utils.vector_to_parameters(torch.tensor(student), model.parameters())
    logits = torch.tensor(np.mean([compute_logits(each, features) for each in teachers], axis=0))
    batches = [t.split(options.batch_size) for t in (torch.tensor(features).double(), logits)]
    optimizer = torch.optim.Adam(model.parameters(), options.learning_rate)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(batches[0]))
    for inputs, targets in list(zip(*batches, strict=True)) * epochs:
        optimizer.zero_grad()
        pair = (model(inputs) / temperature).log_softmax(1), (targets / temperature).softmax(1)
        (nn.functional.kl_div(*pair, reduction="batchmean") * temperature**2).backward()
        optimizer.step()
        scheduler.step()
    return nn.utils.parameters_to_vector(model.parameters()).detach().numpy()


@pytest.mark.parametrize("trainer", TRAINERS)
def test_feddf_matches_autograd(trainer):
    spec = "feddf:proxy_samples=90,batch_size=60,epochs=2,temperature=2,learning_rate=0.01"
    env = make_reset_env(trainer, aggregator=spec, local_steps=3)
    clients, simulator = Clients(env), env.simulator
    shared = clients.initial_parameters
    for round_index, _, _, _, info in iterate_rounds(env):
        rows, users = simulator.aggregator.state.proxy_rows[0], np.flatnonzero(info["received"])
        if local := {u: shared + clients.compute_update(shared, u, round_index) for u in users}:
            shared = average_models(local, clients.counts)
        if len(local) > 1:
            features, options = simulator.population.train.features, simulator.aggregator.options
            shared = distill_by_autograd(shared, local.values(), features[rows], options)
        # Adam divides by a gradient's magnitude, which amplifies float32 rounding.
        np.testing.assert_allclose(get_parameters(env), shared, rtol=0, atol=1e-4)
        shared = get_parameters(env)
    assert len({*rows} - {*simulator.population.sample_indices[0]}) == 90


def test_server_pays_for_distillation():
    spec, settings = "feddf:proxy_samples=30,epochs=2,cores=4", COSTS | {"waterfall_db": -100.0}
    info = make_reset_env(aggregator=spec, **settings).step(ALL_BLOCKS)[4]
    cycles = 1e6 * 30 * (2 + BLOCKS / 3)
    assert info["delay"] == pytest.approx(info["user_delay"].max() + cycles / 4e9)
    assert info["energy"] == pytest.approx(info["user_energy"].sum() + 1e-9 * cycles)


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize(
    ("corruption", "aggregator"),
    [("label-flip", "fedavg"), ("sign-flip:scale=2", "fedavg"), ("sign-flip:scale=2", "median")],
)
def test_corruption_matches_loop(trainer, corruption, aggregator):
    env = make_reset_env(
        trainer, corrupted_fraction=0.3, corruption=corruption, aggregator=aggregator
    )
    clean, clients = Clients(env), Clients(env)
    is_corrupted, shared = env.simulator.state.model.is_corrupted[0], clean.initial_parameters
    factors = np.where(is_corrupted & (corruption != "label-flip"), -2, 1)
    for user in np.flatnonzero(is_corrupted & (corruption == "label-flip")):
        samples = clean.samples[user]
        clients.samples[user] = samples._replace(targets=CLASSES - 1 - samples.targets)
    for round_index, _, observation, _, info in iterate_rounds(env):
        users = np.flatnonzero(info["received"])
        updates = {u: factors[u] * clients.compute_update(shared, u, round_index) for u in users}
        if updates and aggregator == "median":
            shared = shared + np.median(list(updates.values()), axis=0)
        elif updates:
            shared = shared + average_models(updates, clients.counts)
        assert_parameters_close(get_parameters(env), shared)
        assert_parameters_close(info["loss"], compute_training_loss(shared, clean))
        assert_reports_close(observation, [shared] * USERS, clients)
    assert info["corrupted"].sum() == 2


def test_seed_picks_corrupted_users_and_oracle_stays_clean():
    few, many = (
        make_small_env(8, corrupted_fraction=fraction).reset(seed=0)[1]["corrupted"]
        for fraction in (0.3, 0.5)
    )
    assert len(np.unique(few, axis=0)) > 1
    assert (few <= many).all()
    oracles = [
        make_small_env(perfect_uplink=True, rounds=2, corrupted_fraction=fraction)
        for fraction in (0, 0.5)
    ]
    assert_same(*(collect_episode(env)[-1][0] for env in oracles))


@pytest.mark.parametrize("backend", [Backend(), Backend(torch_device="cpu")])
def test_middle_ranks_match_numpy_and_scipy(backend):
    counts = np.array([*range(20), 0, 33, 100])
    rows = np.random.default_rng(0).normal(size=(counts.sum(), 300)).astype(np.float32)
    groups = np.split(rows.copy(), counts.cumsum()[:-1])
    groups[-1][0], rows[-100] = np.inf, np.nan  # a diverged update is trimmed

    def assert_means_close(cut_counts, reduce):
        means = backend.average_middle_ranks(backend.to_device(rows), counts, cut_counts)
        expected = [reduce(group, axis=0) if len(group) else np.zeros(300) for group in groups]
        assert_parameters_close(to_numpy(means), expected)

    assert_means_close(np.maximum(counts - 1, 0) // 2, np.median)
    assert_means_close(counts * 3 // 10, lambda a, axis: scipy.stats.trim_mean(a, 0.3, axis))


def test_trimmed_mean_matches_scipy():
    env = make_reset_env(aggregator="trimmed-mean:fraction=0.2", perfect_uplink=True)
    clients = Clients(env)
    updates = [clients.compute_update(clients.initial_parameters, u, 0) for u in range(USERS)]
    env.step(ALL_BLOCKS)
    expected = clients.initial_parameters + scipy.stats.trim_mean(updates, 0.2)
    assert_parameters_close(get_parameters(env), expected)


COMBINATIONS = [
    CELLS | {"edge_rounds": 2, "personalization": "ditto", "corrupted_fraction": 0.3},
    {"aggregator": "feddf:epochs=1", "personalization": "pfedme", "local_steps": 2},
    {"aggregator": "median", "personalization": "fine-tune", "reward": "log_ratio:personal=true"},
]


@pytest.mark.parametrize("settings", COMBINATIONS)
def test_episode_does_not_depend_on_batch_or_on_copying(settings):
    envs, env = make_small_env(3, rounds=4, **settings), make_small_env(rounds=4, **settings)
    envs.reset(seed=5)
    envs.step(np.tile(ALL_BLOCKS, (3, 1)))
    envs.reset(seed=0, options={"reset_mask": np.array([False, True, False])})
    env.reset(seed=1)
    for round_index in range(4):
        env, action = copy.deepcopy(env), ALL_BLOCKS + round_index
        batched, single = envs.step(np.tile(action, (3, 1))), env.step(action)
        assert_same({key: values[1] for key, values in batched[0].items()}, single[0])
        assert batched[1][1] == single[1]
    assert_same(batched[4]["user_accuracy"][1], single[4]["user_accuracy"])


@pytest.mark.parametrize("settings", COMBINATIONS)
@pytest.mark.filterwarnings("error")
def test_divergence_leaves_next_episode_unchanged(settings):
    env = make_reset_env(**settings)
    expected = play_rounds(env)[-1].parameters
    env.simulator.state.model.initial_learning_rate[:] = 1e30
    while not env.step(ALL_BLOCKS)[2]:
        pass
    env.reset(seed=0)
    assert_same(play_rounds(env)[-1].parameters, expected)


class RecordedNoise(nn.Module):
    """An identity layer that draws from torch's generator in train mode, as dropout does."""

    draws: ClassVar = []

    def forward(self, inputs):
        if self.training:
            self.draws.append(torch.rand(()).item())
        return inputs


@pytest.mark.parametrize(
    "settings", [{"personalization": "pfedme:inner_steps=2"}, {"aggregator": "feddf:epochs=3"}]
)
def test_random_layer_gets_new_draws_in_each_step_and_matches_builtin_trainer(settings):
    settings = settings | {"local_steps": 2, "waterfall_db": -100.0}
    env = make_reset_env(model=lambda: build_torch_model().append(RecordedNoise()), **settings)
    builtin_env = make_reset_env(**settings)
    builtin_env.simulator.engine.update_model(get_parameters(env), None)
    RecordedNoise.draws.clear()
    for each in (env, builtin_env):
        each.step(ALL_BLOCKS)
    assert len(set(RecordedNoise.draws)) == len(RecordedNoise.draws) > 2 * BLOCKS
    assert_parameters_close(get_parameters(env), get_parameters(builtin_env))


def build_with_batch_norm():
    return nn.Sequential(nn.Linear(INPUTS, HIDDEN), nn.BatchNorm1d(HIDDEN), nn.Linear(HIDDEN, 3))


HIERARCHY = CELLS | {"edge_rounds": 2}
REGRESSION = {"dataset": "regression", "dirichlet": None}
LARGE = {"dataset": (np.zeros((400, 100)), np.arange(400) % 2), "users": 200, "samples": 1}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"edge_rounds": 2}, "needs cells above 1"),
        (HIERARCHY | {"aggregator": "mifa"}, 'needs aggregator="fedavg"'),
        (HIERARCHY | {"timing": "fedbuff"}, "needs synchronous timing"),
        (HIERARCHY | {"compressor": "qsgd"}, "cannot be combined with a compressor"),
        ({"backhaul_delay": 1, "timing": "fedbuff"}, "need synchronous timing"),
        ({"personalization": "ditto", "model": build_with_batch_norm}, "replace batch norm"),
        ({"personalization": "ditto:strength=7"}, "product must be below 2"),
        ({"personalization": "pfedme", "momentum": 0.5}, "momentum: it replaces local SGD"),
        ({"personalization": "pfedme", "aggregator": "scaffold"}, "'scaffold' corrects"),
        ({"personalization": "fine-tune", "time_limit": 1}, "time_limit: it trains after"),
        ({"personalization": "local", "report_bits": 9}, "never communicate"),
        ({"reward": "log_ratio:personal=true"}, "needs personalization"),
        ({"rank_by": "worst_user_accuracy"}, "needs personalization"),
        ({"aggregator": "feddf:proxy_samples=500"}, "no user holds .at least 500"),
        (REGRESSION | {"aggregator": "feddf"}, "needs a classification dataset"),
        (REGRESSION | {"corrupted_fraction": 0.5}, 'use "sign-flip"'),
        ({"aggregator": "median", "multiple_access": "over-the-air"}, "each user's update"),
        ({"shard_groups": 2}, "shard_groups needs shards"),
        (
            LARGE | {"personalization": "local", "hidden": 60_000, "distances": None},
            "personal_models: .*state is .* limit of 1,000,000,000",
        ),
    ],
)
def test_invalid_combination_names_cause(settings, message):
    with pytest.raises(ValueError, match=message):
        make_small_env(**settings)
