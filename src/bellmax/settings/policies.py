"""The `policy` argument: the name of a built-in network, or a user-defined torso."""

from collections.abc import Mapping
from typing import Any, Final

from bellmax.envs.spaces import is_image
from bellmax.errors import SettingError
from bellmax.networks.composite import CompositeEncoding
from bellmax.networks.encoding import Encoding
from bellmax.networks.torsos import Torso
from bellmax.unsupported import CUSTOM_NETWORK_HINT

MlpPolicy: Final = "MlpPolicy"
CnnPolicy: Final = "CnnPolicy"
MultiInputPolicy: Final = "MultiInputPolicy"
LinearPolicy: Final = "LinearPolicy"
AUTO: Final = "auto"


def validate_policy(policy: Any) -> str | Torso:
    if isinstance(policy, type) and issubclass(policy, Torso):
        return policy()
    if isinstance(policy, Torso):
        # Compiled programs are cached by their network, so its fields have to be hashable.
        frozen: dict[str, Any] = {name: tuple(value) for name, value in vars(policy).items() if isinstance(value, list)}
        return policy.clone(**frozen)
    if policy not in (names := (MlpPolicy, CnnPolicy, MultiInputPolicy, LinearPolicy, AUTO)):
        raise SettingError(f"policy must be {', '.join(map(repr, names))} or a Flax Linen module, not {policy!r}.")
    return policy


def extract_torso(keywords: dict[str, Any]) -> tuple[Torso | None, dict[str, Any]]:
    """Return the `features_extractor_class` in `keywords["policy_kwargs"]` as an instance, and the other keywords."""
    policy_kwargs = keywords.get("policy_kwargs")
    if not isinstance(policy_kwargs, Mapping) or policy_kwargs.get("features_extractor_class") is None:
        return None, keywords
    policy_kwargs = dict(policy_kwargs)
    torso_class = policy_kwargs.pop("features_extractor_class")
    arguments = policy_kwargs.pop("features_extractor_kwargs", None) or {}
    if not (isinstance(torso_class, type) and issubclass(torso_class, Torso)):
        expected = "features_extractor_class must be a subclass of flax.linen.Module"
        raise SettingError(f"{expected}, not {torso_class!r}. {CUSTOM_NETWORK_HINT}")
    try:
        torso = torso_class(**arguments)
    except TypeError as error:
        hint = "A Flax module infers its input shapes, so it receives no observation_space."
        raise SettingError(
            f"features_extractor_kwargs={arguments!r} does not fit the class: {error}. {hint}"
        ) from error
    return torso, keywords | {"policy_kwargs": policy_kwargs}


def resolve_policy(policy: str | Torso, encoding: Encoding, torso: str | None) -> str | Torso:
    """Replace "auto", and MultiInputPolicy for a non-composite space, by the policy that matches `encoding`."""
    if policy not in (AUTO, MultiInputPolicy):
        return policy
    if isinstance(encoding, CompositeEncoding):
        return MultiInputPolicy
    return CnnPolicy if torso or is_image(encoding) else MlpPolicy


def uses_image_torso(policy: str | Torso, encoding: Encoding) -> bool:
    return policy == CnnPolicy or (policy == MultiInputPolicy and bool(getattr(encoding, "images", ())))
