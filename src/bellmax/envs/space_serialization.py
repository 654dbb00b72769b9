"""Serializes spaces as JSON and arrays, for a model file."""

from typing import Any

import numpy as np
from gymnasium import spaces

from bellmax.envs.spaces import list_subspaces


def serialize_space(space: Any) -> tuple[dict[str, Any], Any]:
    """Return a JSON description of `space`, and a pytree of its arrays."""
    if isinstance(space, spaces.Box):
        return {"type": "Box"}, {"low": space.low, "high": space.high}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": space.dtype.name}, {}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete"}, {"nvec": space.nvec, "start": space.start}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}, {}
    parts = [serialize_space(part) for _, part in list_subspaces(space) or ()]
    header = {"type": "Dict", "keys": list(space.keys())} if isinstance(space, spaces.Dict) else {"type": "Tuple"}
    return header | {"spaces": [description for description, _ in parts]}, [arrays for _, arrays in parts]


def deserialize_space(description: dict[str, Any], arrays: Any, prefix: str) -> spaces.Space:
    """Rebuild a space from `description`, and from the entries of `arrays` whose names start with `prefix`."""
    match description["type"]:
        case "Box":
            low = arrays[f"{prefix}/low"]
            return spaces.Box(low, arrays[f"{prefix}/high"], dtype=low.dtype.type)
        case "Discrete":
            dtype = description.get("dtype", "int64")
            return spaces.Discrete(description["n"], start=description["start"], dtype=dtype)
        case "MultiDiscrete":
            sizes = arrays[f"{prefix}/nvec"]
            return spaces.MultiDiscrete(sizes, sizes.dtype, start=arrays[f"{prefix}/start"])
        case "MultiBinary":
            return spaces.MultiBinary(description["n"])
    parts = [deserialize_space(part, arrays, f"{prefix}/{index}") for index, part in enumerate(description["spaces"])]
    if description["type"] == "Tuple":
        return spaces.Tuple(parts)
    return spaces.Dict(list(zip(description["keys"], parts, strict=True)))
