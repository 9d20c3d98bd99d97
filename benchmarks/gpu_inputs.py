"""Describes arrays in a few numbers, and draws the same ones from that on any machine."""

import numpy as np

_STORED_WHOLE = 4  # Values: a range, a counter or a learning rate.


def recipe(array: np.ndarray) -> dict:
    described = {"shape": list(array.shape), "dtype": array.dtype.name}
    if array.size <= _STORED_WHOLE:
        return described | {"values": array.tolist()}
    return described | {"mean": float(array.mean()), "deviation": float(array.std())}


def draw(recipes: list[dict]) -> list[np.ndarray]:
    rng = np.random.RandomState(0)  # Its stream is the same in every NumPy.
    return [
        np.array(
            r["values"] if "values" in r else rng.normal(r["mean"], r["deviation"], r["shape"]),
            r["dtype"],
        )
        for r in recipes
    ]
