"""The VecEnv classes and wrappers, under the names and import paths of Stable-Baselines3."""

import sys

from bellmax.common.vec_env.env_classes import DummyVecEnv, SubprocVecEnv
from bellmax.common.vec_env.frame_stack import VecFrameStack
from bellmax.common.vec_env.video_recorder import VecVideoRecorder
from bellmax.common.vec_env.wrappers import VecCheckNan, VecExtractDictObs, VecMonitor, VecTransposeImage
from bellmax.envs.vec_env import (
    VecEnv,
    VecEnvIndices,
    VecEnvObs,
    VecEnvStepReturn,
    VecEnvWrapper,
    is_vecenv_wrapped,
    unwrap_vec_wrapper,
)
from bellmax.envs.vec_normalize import VecNormalize, sync_envs_normalization, unwrap_vec_normalize
from bellmax.unsupported import make_module_getattr

__all__ = [
    "DummyVecEnv",
    "SubprocVecEnv",
    "VecCheckNan",
    "VecEnv",
    "VecEnvIndices",
    "VecEnvObs",
    "VecEnvStepReturn",
    "VecEnvWrapper",
    "VecExtractDictObs",
    "VecFrameStack",
    "VecMonitor",
    "VecNormalize",
    "VecTransposeImage",
    "VecVideoRecorder",
    "is_vecenv_wrapped",
    "sync_envs_normalization",
    "unwrap_vec_normalize",
    "unwrap_vec_wrapper",
]

_MODULE_ALIASES = (
    "base_vec_env", "dummy_vec_env", "stacked_observations", "subproc_vec_env", "vec_check_nan",
    "vec_extract_dict_obs", "vec_frame_stack", "vec_monitor", "vec_normalize", "vec_transpose", "vec_video_recorder",
)  # fmt: skip

__getattr__ = make_module_getattr(__name__)
sys.modules.update({f"{__name__}.{name}": sys.modules[__name__] for name in _MODULE_ALIASES})
