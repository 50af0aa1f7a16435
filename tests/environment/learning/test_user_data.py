"""Tables, natural partitions and LEAF directories."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

from support import assert_same, collect_episode, make, make_vec
from wfl_gym import make_scenario

GENERATOR = np.random.default_rng(0)
X = GENERATOR.normal(size=(60, 3))
Y = np.arange(60) % 3
GROUPS = np.repeat([2, 7, 10], [10, 20, 30])
USER_ARRAYS = [(X[group == GROUPS], Y[group == GROUPS]) for group in (2, 7, 10)]
TABLE = pd.DataFrame(
    {
        "income": (5000 + 900 * X[:, 0]).round(2),
        "age": GENERATOR.integers(18, 90, 60),
        "region": GENERATOR.choice(["EU", "NA", "Asia"], 60),
        "is_member": X[:, 1] > 0,
        "site": GROUPS,
        "outcome": np.array(["low", "mid", "high"])[Y],
    }
)
COLUMNS = {"target_column": "outcome", "group_column": "site"}
CSV = TABLE.to_csv(index=False, lineterminator="\n")


def make_population(name="Regression", **settings):
    env = make(name, **settings)
    env.reset(seed=0)
    return env.simulator.population


def get_user_samples(population):
    return [population.samples_of(0, user) for user in range(len(population.user_ids))]


def write_csv(tmp_path, text):
    (tmp_path / "data.csv").write_bytes(text.encode())
    return str(tmp_path / "data.csv")


def write_leaf(directory, users):
    directory.mkdir(parents=True, exist_ok=True)
    for user_id, (x, y) in users.items():
        record = {"x": np.asarray(x).tolist(), "y": np.asarray(y).tolist()}
        document = {"users": [user_id], "num_samples": [len(y)], "user_data": {user_id: record}}
        (directory / f"{user_id}.json").write_text(json.dumps(document))


def test_table_is_standardized_and_one_hot_encoded():
    train, test = TABLE[:45], TABLE[45:].assign(region=["Mars", "EU", "NA"] * 5)
    population = make_population(dataset=(train, test[test.columns[::-1]]), **COLUMNS)
    mean, std = train[["income", "age"]].mean(), train[["income", "age"]].std(ddof=0)
    for table, samples in ((train, population.train), (test, population.test)):
        one_hot = table[["region"]].to_numpy() == np.array(["Asia", "EU", "NA"], object)
        expected = np.c_[(table[["income", "age"]] - mean) / std, one_hot, table["is_member"]]
        np.testing.assert_allclose(samples.features, expected, atol=1e-6)
        labels = np.array(population.class_labels)[samples.targets[:, 0].astype(int)]
        assert labels.tolist() == table["outcome"].tolist()
    assert population.feature_names[1:4] == ("age", "region=Asia", "region=EU")
    assert population.counts.tolist() == [[10, 20, 15]]


@pytest.mark.parametrize("settings", [COLUMNS, {"target_column": "outcome", "split": [range(9)]}])
def test_standardization_uses_training_rows_only(settings):
    features = make_population(dataset=TABLE, **settings).samples_of(0).features[:, :2]
    np.testing.assert_allclose([features.mean(0), features.std(0)], [[0, 0], [1, 1]], atol=1e-6)


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        TABLE.assign(remarks="checked").to_csv(),
        TABLE.to_csv(index=False, sep=";", decimal=","),
        TABLE.to_csv(index=False, sep="\t", quoting=1),
        "\ufeffSurvey of 2026\r\n\r\n" + CSV.replace(",", ", ").replace("\n", "\r\n,,,\r\n"),
        CSV.replace("outcome", "Outcome ").replace("True", "TRUE").replace("\n", ",\n"),
    ],
    ids=["plain", "index", "decimal-comma", "quoted-tabs", "title", "letter-case"],
)
def test_csv_equals_data_frame(tmp_path, text):
    actual = make_population(dataset=write_csv(tmp_path, text), **COLUMNS)
    assert actual.describe()["sha256"] == make_population(dataset=TABLE, **COLUMNS).source.checksum
    assert actual.user_ids == ("2", "7", "10")


@pytest.mark.parametrize("dataset", [TABLE.astype(object), TABLE.to_dict("records")])
def test_object_columns_and_dict_rows_equal_data_frame(dataset):
    expected = make_population(dataset=TABLE, **COLUMNS).describe()
    assert make_population(dataset=dataset, **COLUMNS).describe() == expected


@pytest.mark.parametrize(
    ("column", "values", "message"),
    [
        ("age", [30, 31, ""], "row 4: age is '', a missing value"),
        ("age", [30, "NA"], "row 3: age is 'NA', not a number"),
        ("age", [30, "inf"], "row 3: age is 'inf', not a finite number"),
        ("age", ["1,200", "950"], "row 2: age is '1,200'.*thousands"),
        ("age", ["12%", "15%"], "formatted number"),
        ("age", ["$1,200.50", "$3"], "formatted number"),
        ("age", ["2024-01-02", "2024-02-03"], "a date"),
        ("age", ["Jan 3, 2024", "Feb 14, 2024"], "a date"),
        ("age", ["3 March 2024", "Mon, 4 Mar 2024"], "a date"),
        ("age", ["Jan-24", "2024-02"], "a date"),
        ("age", ["9:30", "10:45 PM"], "a date"),
        ("age", ["3 kg", "14 kg"], "formatted number"),
        ("age", ["-70dBm", "-85dBm"], "formatted number"),
        ("age", ["EUR 3.50", "EUR 14.00"], "formatted number"),
        ("age", range(1, 61), "age is '1', a row number"),
        ("age", range(900, 0, -15), "a row number"),
        ("age", np.arange(60) * 7 % 60, "a row number"),
        *[
            (column, ["a", "b", marker], "row 4.*a missing value")
            for column in ("outcome", "site")
            for marker in ("NA", "?", "NULL")
        ],
        ("region", ["EU", "eu"], "row 3: region is 'eu'.*letter case"),
        ("region", ["EU", "ＥＵ"], "row 3: region .*Unicode form"),
        ("site", ["a b", "a  b."], r"row 3: site is 'a  b\.'"),
        ("region", [f"id-{index}" for index in range(60)], "feature_columns"),
        ("outcome", [1.5, 2.5, "unknown"], "row 4: outcome is 'unknown'"),
        ("outcome", range(20, 50), "task="),
        ("site", ["a", ""], "row 3: site is '', a missing value"),
    ],
)
def test_ambiguous_csv_cell_is_named(tmp_path, column, values, message):
    table = TABLE.assign(**{column: (list(values) * 30)[:60]})
    with pytest.raises(ValueError, match=message):
        make("Regression", dataset=write_csv(tmp_path, table.to_csv(index=False)), **COLUMNS)


def test_decomposed_accents_are_the_same_category(tmp_path):
    text = TABLE.assign(region=["Süd", "Su\u0308d", "Ost"] * 20).to_csv(index=False)
    population = make_population(dataset=write_csv(tmp_path, text), **COLUMNS)
    assert population.feature_names[2:-1] == ("region=Ost", "region=Süd")


def test_thousands_points_in_semicolon_csv_are_rejected(tmp_path):
    text = TABLE.assign(age=["1.200", "950"] * 30).to_csv(index=False, sep=";")
    with pytest.raises(ValueError, match=r"age is '1\.200'.*thousands"):
        make("Regression", dataset=write_csv(tmp_path, text), **COLUMNS)


def test_feature_columns_and_scale_keep_integer_tokens():
    settings = {"feature_columns": "age", "feature_scale": 1}
    population = make_population(dataset=(TABLE, TABLE), **COLUMNS, **settings)
    assert population.has_integer_inputs
    np.testing.assert_array_equal(population.train.features[:, 0], TABLE["age"])


def test_groups_keep_samples_with_their_user():
    order = np.random.default_rng(1).permutation(60)
    population = make_population("DigitsNonIID", dataset=(X[order], Y[order]), groups=GROUPS[order])
    assert population.user_ids == (2, 7, 10)
    assert population.counts.tolist() == [[8, 16, 24]]
    test_values = set(population.test.features[:, 0])
    for samples, (x, _) in zip(get_user_samples(population), USER_ARRAYS, strict=True):
        assert set(samples.features[:, 0]) == set(x[:, 0].astype(np.float32)) - test_values


def test_single_sample_user_keeps_its_sample():
    groups = [*range(20), *[20] * 40]
    assert make_population(dataset=(X, Y), groups=groups).counts.tolist() == [[1] * 20 + [32]]


def test_per_user_forms_give_same_episode(tmp_path):
    write_leaf(tmp_path / "leaf", dict(zip("abc", USER_ARRAYS, strict=True)))
    forms = [
        USER_ARRAYS,
        dict(zip("zyx", USER_ARRAYS, strict=True)),
        {index: USER_ARRAYS[index] for index in (2, 0, 1)},
        [{"x": x, "y": y} for x, y in USER_ARRAYS],
        [torch.utils.data.TensorDataset(*map(torch.tensor, pair)) for pair in USER_ARRAYS],
        tmp_path / "leaf",
    ]
    expected = collect_episode(make("Regression", dataset=(X, Y), groups=GROUPS, rounds=2))
    for form in forms:
        assert_same(collect_episode(make("Regression", dataset=form, rounds=2)), expected)


def test_users_follow_data_in_scenario_and_vector_env():
    settings = {"dataset": USER_ARRAYS, "distances": [10, 20, 30]}
    scenario = make_scenario("wfl/Crowd-v0", **settings)
    assert (scenario.users, scenario.samples, scenario.dirichlet) == (3, (8, 16, 24), None)
    assert make_vec("Digits", 2, **settings).reset(seed=0)[0]["samples"].shape == (2, 3)


def test_pair_is_train_and_test_but_list_of_arrays_is_users():
    first, second = USER_ARRAYS[2], USER_ARRAYS[0]
    datasets = [torch.utils.data.TensorDataset(*map(torch.tensor, p)) for p in (first, second)]
    for form in ((first, second), datasets, {"test": second, "train": first}):
        assert make_population(dataset=form, samples=2).describe()["test_size"] == 10
    assert make_population(dataset=[first, second]).counts.tolist() == [[24, 8]]
    with pytest.raises(ValueError, match="give a dict by user"):
        make("Regression", dataset=datasets, users=2)


def test_leaf_uses_its_test_directory(tmp_path, monkeypatch):
    write_leaf(tmp_path / "leaf" / "train", {"a": USER_ARRAYS[0], "b": USER_ARRAYS[1]})
    write_leaf(tmp_path / "leaf" / "test", {"a": USER_ARRAYS[2], "b": ([], [])})
    monkeypatch.chdir(tmp_path)
    population = make_population(dataset="leaf")
    assert (population.user_ids, population.counts.tolist()) == (("a", "b"), [[10, 20]])
    np.testing.assert_array_equal(population.test.features, X[30:].astype(np.float32))


def test_leaf_text_becomes_character_tokens(tmp_path):
    write_leaf(tmp_path / "train", {"a": (["ab ", "b c"], ["c", " "]), "b": (["cab"], ["1"])})
    write_leaf(tmp_path / "test", {"a": (["bba"], ["C"])})
    population = make_population(dataset=tmp_path)
    assert population.train.features.tolist() == [[1, 2, 0], [2, 0, 3], [3, 1, 2]]
    assert population.class_labels == (" ", "1", "C", "c")
    assert population.has_integer_inputs


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("[10]", "[11]", "num_samples is 11"), ("user_data", "data", "not LEAF"), ("}}}", "", "JSON")],
)
def test_invalid_leaf_file_is_named(tmp_path, old, new, message):
    write_leaf(tmp_path, {"a": USER_ARRAYS[0]})
    (tmp_path / "a.json").write_text((tmp_path / "a.json").read_text().replace(old, new))
    with pytest.raises(ValueError, match=rf"a\.json.*{message}"):
        make("Regression", dataset=tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dataset": TABLE}, "give target_column"),
        ({"dataset": TABLE, "target_column": "outcom"}, "did you mean 'outcome'"),
        ({"dataset": TABLE, **COLUMNS, "users": 4}, "users is 4, but the dataset gives 3"),
        ({"dataset": TABLE, **COLUMNS, "dirichlet": 1}, "dirichlet can't be given"),
        ({"dataset": TABLE, **COLUMNS, "feature_columns": "outcome"}, "includes the target"),
        ({"dataset": TABLE.assign(age=pd.Timestamp(0)), **COLUMNS}, "age is Timestamp"),
        ({"dataset": (TABLE, TABLE.drop(columns="age")), **COLUMNS}, "test set"),
        ({"dataset": USER_ARRAYS, "randomize": {"dirichlet": (0.1, 1)}}, "dirichlet can't be"),
        ({"dataset": (X, Y), "randomize": {"feature_scale": (1, 2)}}, "cannot change"),
        ({"dataset": [TABLE, TABLE], "target_column": "outcome"}, "give a dict by user"),
        ({"dataset": (X, Y), "target_column": "y"}, "need a table"),
        ({"dataset": (X, Y), "group_column": "site"}, "give groups"),
        ({"dataset": (X, Y), "groups": GROUPS[1:]}, "groups has 59 entries"),
        ({"dataset": (X, Y), "groups": [1.0, np.nan] * 30}, "row 1.*missing"),
        ({"dataset": "digits", "groups": GROUPS}, "is built in"),
        ({"dataset": {"ann": (X, Y), "bob": (X[:0], Y[:0])}}, "user 'bob' has no training samples"),
        ({"dataset": [(X, Y), (X[:, :2], Y)]}, "user 1: x has shape"),
        ({"dataset": [(X, Y), (X * np.inf, Y)]}, "user 1: x is not finite in row 0"),
        ({"dataset": {"train": (X, Y), "valid": (X, Y)}}, "holds train, valid"),
    ],
)
def test_invalid_user_data_is_rejected(settings, message):
    with pytest.raises(ValueError, match=message):
        make("Regression", **settings)


@pytest.mark.parametrize(
    ("settings", "expected_count"),
    [
        ({"dataset": TABLE, "target_column": "outcome"}, 48),
        ({"dataset": (X[:59], Y[:59]), "dirichlet": 1}, 47),
        ({"dataset": (X, Y, X[:9], Y[:9])}, 60),
        ({"dataset": (X, Y), "samples": 2}, 30),
        ({"dataset": (X, Y), "total_samples": 20}, 20),
    ],
)
def test_whole_training_set_is_used_by_default(settings, expected_count):
    population = make_population(**settings)
    assert len(np.unique(population.sample_indices)) == expected_count


@pytest.mark.parametrize("name", ["Id", "index", "PassengerId", "patient_id", "Unnamed: 0"])
def test_identifier_is_a_feature_only_on_request(name):
    table = TABLE[["income", "outcome"]].assign(**{name: range(60)})
    settings = {"dataset": table, "target_column": "outcome"}
    assert make_population(**settings).feature_names == ("income",)
    assert make_population(**settings, feature_columns=name).feature_names == (name,)
    assert make_population(dataset=(table[[name, "income"]], Y)).feature_names == ("income",)


@pytest.mark.parametrize(
    "values", [["4G", "5G"], ["1st", "2nd"], ["10-19", "20-29"], ["jun", "may"]]
)
def test_categories_that_resemble_numbers_or_dates_are_encoded(values):
    table = pd.DataFrame({"humid": values * 30, "y": Y})
    names = make_population(dataset=table, target_column="y").feature_names
    assert names == tuple(f"humid={value}" for value in values)


@pytest.mark.parametrize(
    ("labels", "task"),
    [
        (("01", "1", "2"), None),
        (("250.1", "250.10", "401.9"), "classification"),
        (("1000", "1E3", "2E1"), "classification"),
        (("9007199254740992", "9007199254740993", "9007199254740994"), "classification"),
    ],
)
def test_label_codes_keep_their_spelling(tmp_path, labels, task):
    path = write_csv(tmp_path, TABLE.assign(outcome=labels * 20).to_csv(index=False))
    assert make_population(dataset=path, task=task, **COLUMNS).class_labels == labels


def test_category_dtype_is_kept_when_tables_differ_in_categories():
    users = {
        user_id: pd.DataFrame({"ward": codes * 10, "y": np.array(codes * 10) / 4}, dtype="category")
        for user_id, codes in enumerate([[10, 20], [20, 70], [10, 70]])
    }
    population = make_population(dataset=users, target_column="y")
    assert population.feature_names == ("ward=10", "ward=20", "ward=70")
    assert population.class_labels == (2.5, 5, 17.5)


@pytest.mark.parametrize(
    ("text", "target_column"),
    [
        ("0.5,1.5,2.5\n" * 9 + "0.5,2,2.5\n" * 30, 2),
        ("1,2,yes\n" * 30, 2),
        ("5.1,3.5,setosa\n" * 30, "setosa"),
        ("a,b,y\n" + "1,2,yes\n" * 30, "yes"),
    ],
)
def test_data_row_is_not_a_header(tmp_path, text, target_column):
    with pytest.raises(ValueError, match="found no header"):
        make("Regression", dataset=write_csv(tmp_path, text), target_column=target_column)


@pytest.mark.parametrize("names", [(0, 1, 2), (1, 2, 3), (2000, 2010, 2020)])
def test_numbered_columns_are_a_header(tmp_path, names):
    path = write_csv(tmp_path, pd.DataFrame(X, columns=names).to_csv())
    population = make_population(dataset=(path, path), target_column=names[2])
    np.testing.assert_array_equal(population.train.targets, X[:, 2:].astype(np.float32))


def test_file_error_names_the_setting_or_encoding(tmp_path):
    (tmp_path / "uci.data").write_text(CSV, "utf-16")
    with pytest.raises(ValueError, match="give target_column"):
        make("Regression", dataset=tmp_path / "uci.data")
    with pytest.raises(ValueError, match="not CSV in UTF-8"):
        make("Regression", dataset=tmp_path / "uci.data", **COLUMNS)


def test_leaf_test_file_and_metadata_file_do_not_train(tmp_path):
    names = ["all_data_train_9", "latest", "all_data_test_9"]
    write_leaf(tmp_path, dict(zip(names, USER_ARRAYS, strict=True)))
    (tmp_path / "._latest.json").write_bytes(b"\x00\x05\x16\x07")
    population = make_population(dataset=tmp_path)
    assert (population.user_ids, population.counts.tolist()) == (tuple(names[:2]), [[10, 20]])
    np.testing.assert_array_equal(population.test.features, X[30:].astype(np.float32))


@pytest.mark.parametrize(
    ("y", "y_test"), [(Y, Y * 0 - 1), (Y, Y * 0), (Y, Y + 3), (X[:, 0], Y * 0)]
)
def test_unlabeled_test_set_is_rejected(y, y_test):
    with pytest.raises(ValueError, match="test set is unlabeled"):
        make("Regression", dataset=(X, y, X, y_test))


@pytest.mark.parametrize("unit", [1e4, 1e-4])
def test_regression_table_converges_in_any_unit(unit):
    table = pd.DataFrame(X).assign(y=unit * (3 + X[:, 0]))
    env = make("Regression", dataset=(table, table), target_column="y", users=3, radius=1)
    env.reset(seed=0)
    for _ in range(60):
        env.step([0, 1, 2] + [3] * 6)
    population = env.simulator.population
    outputs = env.simulator.engine.predict(population.train.features)[:, 0]
    errors = population.target_mean + population.target_std * outputs - table["y"]
    assert np.mean(errors**2) < 0.1 * table["y"].var()


def test_larger_output_layer_is_indexed_by_label():
    y = np.array([0, 1, 3])[Y]
    settings = {"dataset": (X, y, X, y), "dirichlet": 1}
    population = make_population(**settings, model=lambda: torch.nn.Linear(3, 5))
    assert (population.class_labels, population.output_size) == ((0, 1, 2, 3, 4), 5)
    np.testing.assert_array_equal(population.train.targets[:, 0], y)
    assert_same(population.sample_indices, make_population(**settings).sample_indices)
    with pytest.raises(ValueError, match="4 outputs"):
        make("Regression", dataset=(X, y + 1), model=lambda: torch.nn.Linear(3, 4))


def test_csv_file_is_encoded_again_only_if_it_or_its_settings_change(tmp_path):
    def load_csv(slope, **settings):
        rows = (f"{x % 11},{x % 5},{slope * (x % 7) / 10}" for x in range(1, 200, 3))
        (tmp_path / "data.csv").write_text("\n".join(["x,z,y", *rows]))
        settings |= {"dataset": tmp_path / "data.csv", "target_column": "y", "task": "regression"}
        return make("Regression", **settings).simulator.population.train

    first = load_csv(1)
    assert load_csv(1).features is first.features
    assert (load_csv(2).targets != first.targets).any()
    assert load_csv(2, feature_columns="x").features.shape[1] < first.features.shape[1]
