"""Local differential privacy: each user clips its update, and adds Gaussian noise to it."""

from wfl_experiments import compare
from wfl_gym import Compressor


class ClipAndNoise(Compressor):
    """The Gaussian mechanism. An epsilon also needs an accountant for each user's packets."""

    def __init__(self, max_norm=0.5, noise_multiplier=0.02):
        self.max_norm, self.noise_std = max_norm, noise_multiplier * max_norm

    def compress_updates(self, updates):
        deltas = updates.compute_deltas()  # (num_envs, users, parameter_count)
        norms = self.xp.linalg.vector_norm(deltas, axis=2, keepdims=True)
        clipped = deltas / self.xp.clip(norms / self.max_norm, 1, None)
        noise = self.rng.normal(0, self.noise_std, size=tuple(deltas.shape))
        return updates.replace_deltas(clipped + self.to_device(noise))


if __name__ == "__main__":
    print(compare("wfl/DigitsNonIID-v0", ["age"], compressor=ClipAndNoise, seeds=2, rounds=20))
