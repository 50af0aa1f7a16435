"""Limits on the products of sizes, which keep an env within a few gigabytes."""

LIMITS = {
    "envs": 65_536,
    "envs × users × links of a user": 20_000_000,
    "envs × users × outputs": 100_000_000,
    "envs × users × proxy outputs": 1_000_000_000,
    "envs × users × parameters": 1_000_000_000,
    "envs × a component's state": 1_000_000_000,
    "envs × samples": 20_000_000,
    "envs × generated values": 200_000_000,
    "envs × (samples × widths + weights)": 1_000_000_000,
    "episodes × rounds, in a comparison": 100_000_000,
    "parallel episodes × rounds × (users + 160)": 2_000_000_000,
}


def check_size(name: str, size: int) -> None:
    if size > LIMITS[name]:
        raise ValueError(f"{name} is {size:,}, above the limit of {LIMITS[name]:,}")
