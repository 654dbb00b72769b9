"""Selects the torso and the observation encoding for the size and the axis order of images."""

import dataclasses
from typing import Any

from bellmax.agents.builder import EnvSpec
from bellmax.envs.spaces import get_height_axis, get_min_side, infer_channels_first, is_image, make_encoding
from bellmax.errors import EnvError, SettingError
from bellmax.networks.composite import CompositeEncoding, get_by_path
from bellmax.networks.encoding import Encoding, ImageEncoding, PixelEncoding
from bellmax.networks.torsos import TORSO_SPECS

_IMAGE_SETTINGS = "torso", "features_dim", "channels_first", "downsample"
_SMALL_TORSO_SIDE = 42


def _is_channels_first(settings: Any, shape: tuple[int, ...]) -> bool:
    return infer_channels_first(shape) if settings.channels_first is None else settings.channels_first


def get_image_defaults(settings: Any, encoding: Encoding, has_image_torso: bool) -> dict[str, Any]:
    """Return the defaults of `_IMAGE_SETTINGS`. Several images share them, so the smallest image decides."""
    if not has_image_torso:
        for name in _IMAGE_SETTINGS:
            if getattr(settings, name) is not None:
                raise SettingError(f"{name} is a setting of CnnPolicy, or of MultiInputPolicy with images.")
        return {}
    images = [leaf.encoding for leaf in encoding.images] if isinstance(encoding, CompositeEncoding) else [encoding]
    shapes = [image.shape for image in images]
    if not shapes or len(shapes[0]) not in (2, 3, 4) or encoding.ranges:
        raise EnvError("CnnPolicy needs image observations with 2 to 4 axes. Use MlpPolicy or MultiInputPolicy.")
    full_size, shape = min((get_min_side(shape, _is_channels_first(settings, shape)), shape) for shape in shapes)
    downsample = settings.downsample or (max(1, full_size // _SMALL_TORSO_SIDE) if settings.torso == "small" else 1)
    side = full_size // downsample
    valid_torsos = [name for name, torso_spec in TORSO_SPECS.items() if side >= torso_spec.min_image_size]
    torso = settings.torso or next((name for name in ("nature", "grid") if name in valid_torsos), "impala")
    if torso not in valid_torsos:
        raise SettingError(
            f"torso={torso!r} needs images of at least {TORSO_SPECS[torso].min_image_size} pixels per side, but shape "
            f"{shape} with channels_first={_is_channels_first(settings, shape)} and downsample={downsample} leaves "
            f"{side}. Torsos that fit: {', '.join(valid_torsos) or 'none'}."
        )
    layouts = {_is_channels_first(settings, shape) for shape in shapes}
    channels_first = layouts.pop() if len(layouts) == 1 else None
    return dict(zip(_IMAGE_SETTINGS, (torso, TORSO_SPECS[torso].features_dim, channels_first, downsample), strict=True))


def build_encoding(settings: Any, spec: EnvSpec) -> Encoding:
    """Return the encoding of `spec.observation_space`, with an `ImageEncoding` for each input of the torso."""
    space = spec.observation_space

    def to_image_encoding(encoding: Encoding, path: tuple[Any, ...]) -> Encoding:
        has_byte_range = encoding.dtype == "uint8" and get_by_path(space, path).high.max() == 255
        if settings.torso is None:
            return PixelEncoding(encoding.shape, encoding.dtype) if has_byte_range else encoding
        axis = get_height_axis(encoding.shape, _is_channels_first(settings, encoding.shape))
        scale = 1 / 255 if has_byte_range and settings.normalize_images is not False else 1.0
        patch_size = TORSO_SPECS[settings.torso].patch
        return ImageEncoding(encoding.shape, encoding.dtype, axis, settings.downsample, patch_size, scale)

    encoding = make_encoding(space)
    if isinstance(encoding, CompositeEncoding) and not isinstance(spec.policy, str):
        encoding = dataclasses.replace(encoding, nested=True)
    has_images = isinstance(encoding, CompositeEncoding) or is_image(encoding)
    if settings.torso is None and not (settings.normalize_images and has_images):
        return encoding
    if isinstance(encoding, CompositeEncoding):
        return encoding.with_images([to_image_encoding(image, path) for path, image in encoding.images])
    return to_image_encoding(encoding, ())
