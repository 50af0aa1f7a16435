"""The settings of the dataset and of its split among users."""

from collections.abc import Iterable, Set
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from wfl_gym.scenario.size import MAX_SAMPLES, SizeSettings
from wfl_gym.utils.settings import Count, OneOrMore, Positive

# The settings that control the reading of a user's own dataset
SOURCE_SETTINGS = ("target_column", "group_column", "feature_columns", "groups", "feature_scale")
# A DataFrame's columns may be numbered.
ColumnName = Annotated[str, BeforeValidator(lambda name: str(name) if type(name) is int else name)]


def order_by_user(values: Any) -> dict[Any, Any]:
    """A list's or dict's values by user id. Integer ids are sorted; others keep their order."""
    by_user = dict(values.items() if hasattr(values, "items") else enumerate(values))
    if all(str(user_id).isdecimal() for user_id in by_user):
        return dict(sorted(by_user.items(), key=lambda item: int(item[0])))
    return by_user


def _convert_indices(user_id: Any, indices: Any) -> Any:
    if isinstance(indices, Set):
        indices = sorted(indices)
    indices = indices.tolist() if hasattr(indices, "tolist") else indices
    if not isinstance(indices, list | tuple | range):
        return indices
    indices = [index.tolist() if hasattr(index, "tolist") else index for index in indices]
    if all(isinstance(index, bool) for index in indices):
        indices = [index for index, is_selected in enumerate(indices) if is_selected]
    if not indices:
        raise ValueError(f"user {user_id!r} has no samples: remove that user")
    return indices


class DataSettings(SizeSettings):
    """Data"""

    dataset: Any = "regression"
    """A built-in name; arrays or an `.npz` file; a CSV file or DataFrame; a torch `Dataset`; a
    list or dict of these by user; or a LEAF directory."""
    task: Literal["classification", "regression"] | None = None
    """The type of your own targets. By default it is inferred, and ambiguity is an error."""
    target_column: ColumnName | None = None
    """The column of a table to predict."""
    group_column: ColumnName | None = None
    """The column of a table that identifies each row's user. It sets `users` and `samples`."""
    feature_columns: OneOrMore[ColumnName] | None = None
    """The columns of a table to use as features. By default, all but the target, the group
    and identifiers."""
    groups: tuple[Any, ...] | None = None
    """The user id of each training sample of your own arrays. It sets `users` and `samples`."""
    feature_scale: Positive | None = None
    """The divisor of your own features. By default `uint8` images are divided by 255, a table's
    numeric columns are standardized, and other features are unchanged."""
    samples: OneOrMore[Annotated[Count, Field(le=MAX_SAMPLES)]] = (12, 10, 8, 4, 2)
    """K_i, each user's sample count: a number, or a list that is repeated or cut to U."""
    total_samples: Annotated[Count, Field(le=MAX_SAMPLES)] | None = None
    """Rescales the K_i to this sum. For your own dataset it defaults to the training set's size.
    Giving `samples` or `split` clears the default."""
    dirichlet: Annotated[Positive, Field(ge=1e-6, le=1e9)] | None = None
    """Label skew: each user's class distribution is Dirichlet with this α for every class."""
    shards: Annotated[Count, Field(le=1000)] | None = None
    """Label skew: each user holds this many shards of the label-sorted samples."""
    shard_groups: Count | None = None
    """Label skew between groups of users: user i is in group i mod this number, and a group's
    `shards` are adjacent. With as many groups as `cells`, each cell has its own labels."""
    quantity_skew: Annotated[Positive, Field(ge=1e-6, le=1e9)] | None = None
    """The users' fractions of the K samples are Dirichlet with this α, drawn at each reset."""
    split: tuple[OneOrMore[Annotated[int, Field(ge=0, lt=2**62)]], ...] | None = None
    """Your own split: for each user, the indices of its training samples, as a list or dict."""

    @field_validator("groups", "feature_columns", mode="before")
    @classmethod
    def _convert_array(cls, values: Any) -> Any:
        return values.tolist() if hasattr(values, "tolist") else values

    @field_validator("split", mode="before")
    @classmethod
    def _convert_split(cls, split: Any) -> Any:
        """Each user's indices as a list, from the containers that partitioners return."""
        if split is None:
            return None
        if isinstance(split, str | Set) or not isinstance(split, Iterable):
            raise ValueError("expected a list or dict with each user's sample indices")
        return [_convert_indices(*item) for item in order_by_user(split).items()]

    @model_validator(mode="after")
    def _check_data(self) -> Self:
        self._check_length("split", "users")
        if self.total_samples is not None and self.total_samples < self.users:
            raise ValueError(
                f"total_samples is {self.total_samples}, too few to give {self.users} users "
                "one each: raise it, give samples or a larger dataset, or lower users"
            )
        if self.shard_groups is not None and self.shards is None:
            raise ValueError("shard_groups needs shards")
        conflicts = [("dirichlet", "shards"), ("groups", "group_column")]
        conflicts += [
            ("split", name) for name in ("dirichlet", "shards", "quantity_skew", "total_samples")
        ]
        for first, second in conflicts:
            if getattr(self, first) is not None and getattr(self, second) is not None:
                raise ValueError(f"give {first} or {second}, not both")
        return self
