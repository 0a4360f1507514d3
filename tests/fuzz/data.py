"""What a buffer holds before the launch. A saved script carries a copy of this file."""

from math import inf, nan

import numpy as np
import torch

_OUTLIERS = [0, 0, inf, nan, 1e37, 1e30, 1e20, 3e6, 1e-20, 1e-30, 1e-42]
_TORCH_NAMES = {"float8e4nv": "float8_e4m3fn", "float8e5": "float8_e5m2"}


def filled(random, size, dtype, data, values):
    """`data` says how to draw from the range or the list `values`."""
    dtype = getattr(torch, _TORCH_NAMES.get(dtype, dtype))
    if data == "listed":
        numbers = random.choice(values, size)
    elif data == "extreme":
        facts = torch.finfo(dtype)
        sizes = [0, 1, 3, inf, nan, facts.max, facts.max / 2, facts.tiny, facts.tiny * facts.eps, facts.tiny / 4]
        anywhere = np.exp2(random.uniform(np.log2(facts.tiny), np.log2(facts.max) - 1, size))
        numbers = np.where(random.random(size) < 0.6, random.choice(sizes, size), anywhere)
        numbers *= random.choice([-1, 1], size)
    elif data.startswith("real"):
        numbers = random.uniform(*values, size)
    else:
        low, high = values
        numbers = random.integers(low if dtype.is_signed else max(low, 0), high, size, endpoint=True)
        if data == "edges":
            numbers = np.where(random.random(size) < 0.3, random.choice([low, high, high - 1, 0, 1], size), numbers)
    if data.endswith("with holes"):  # few enough to leave most sums finite
        numbers, count = numbers.astype(float), random.integers(min(size // 16, 4) + 1)
        holes = [nan] if dtype == torch.float8_e4m3fn else [inf, -inf, -inf, nan]
        numbers[random.integers(size, size=count)] = random.choice(holes, count)
    if data.endswith("with outliers"):
        count = random.integers(1, 5)
        numbers[random.integers(size, size=count)] = random.choice(_OUTLIERS, count) * random.choice([-1, 1], count)
    return torch.from_numpy(numbers).to(dtype)
