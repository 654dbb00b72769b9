"""`VecVideoRecorder`."""

import importlib.util
import math
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
from PIL import Image

from bellmax.common.vec_env.pass_through import PassThroughWrapper
from bellmax.envs.vec_env import VecEnv, VecEnvStepReturn, require_images
from bellmax.errors import SettingError, format_missing_extra
from bellmax.file_io import PathLike, to_absolute_path
from bellmax.validation import make_int_validator, make_setting_error
from bellmax.visualization.frame_writers import FrameWriter, open_frame_writer


class VecVideoRecorder(PassThroughWrapper):
    """Records the envs' frames, in a grid, as `<name_prefix>-step-<first>-to-step-<last>.mp4`.

    Frames are encoded as they arrive. `close`, or the end of the process, completes an unfinished video.

    Args:
        venv: The VecEnv to wrap. Its envs must be able to render in "rgb_array" mode.
        video_folder: The output directory, which is created.
        record_video_trigger: A function of the vector step count that returns whether to start a video.
        video_length: The number of vector steps in a video.
        name_prefix: The prefix of the file names.

    Attributes:
        step_id: The number of vector steps so far.
        recording: Whether a video is unfinished.
        video_path: The path of the latest video.

    Raises:
        SettingError: If an argument is invalid, or the `video` extra is not installed.
    """

    def __init__(
        self,
        venv: VecEnv,
        video_folder: PathLike,
        record_video_trigger: Callable[[int], bool],
        video_length: int = 200,
        name_prefix: str = "rl-video",
    ) -> None:
        super().__init__(venv)
        if importlib.util.find_spec("av") is None:
            raise SettingError(format_missing_extra("VecVideoRecorder", "video"))
        if not callable(record_video_trigger):
            raise make_setting_error("record_video_trigger", "a function of the step count", record_video_trigger)
        self.record_video_trigger, self.name_prefix = record_video_trigger, name_prefix
        self.video_length = make_int_validator(1)("video_length", video_length)
        self.video_folder = to_absolute_path(video_folder)
        self.video_folder.mkdir(parents=True, exist_ok=True)
        self.step_id = self._last_step = 0
        self._write_frame: FrameWriter | None = None

    @property
    def recording(self) -> bool:
        return self._write_frame is not None

    def reset(self) -> Any:
        obs = self.venv.reset()
        if self.record_video_trigger(self.step_id):
            self._start_video()
        return obs

    def step_wait(self) -> VecEnvStepReturn:
        result = self.venv.step_wait()
        self.step_id += 1
        if self._write_frame:
            self._write_frame(_tile_frames(require_images(self.venv)))
            if self.step_id >= self._last_step:
                self._finish_video()
        elif self.record_video_trigger(self.step_id):
            self._start_video()
        return result

    def close(self) -> None:
        self._finish_video()
        super().close()

    def _start_video(self) -> None:
        self._finish_video()
        first_frame, self._last_step = _tile_frames(require_images(self.venv)), self.step_id + self.video_length
        name = f"{self.name_prefix}-step-{self.step_id}-to-step-{self._last_step}.mp4"
        self.video_path, stack = str(self.video_folder / name), ExitStack()
        fps = self.metadata.get("render_fps") or 30
        self._write_frame = stack.enter_context(open_frame_writer(self.video_path, fps))
        self._close_file = weakref.finalize(self, stack.close)
        self._write_frame(first_frame)

    def _finish_video(self) -> None:
        if self._write_frame:
            self._write_frame = None
            self._close_file()


def _tile_frames(frames: list[np.ndarray]) -> Image.Image:
    """Return `frames` in a nearly square grid, padded to the even width and height that H.264 requires."""
    row_count = math.ceil(math.sqrt(len(frames)))
    column_count, (height, width) = math.ceil(len(frames) / row_count), frames[0].shape[:2]
    grid = Image.new("RGB", (-(-column_count * width // 2) * 2, -(-row_count * height // 2) * 2))
    for index, frame in enumerate(frames):
        row, column = divmod(index, column_count)
        grid.paste(Image.fromarray(frame.astype(np.uint8, copy=False)), (column * width, row * height))
    return grid
