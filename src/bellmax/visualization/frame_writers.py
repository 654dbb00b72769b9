"""Frame writers for a window, a GIF and an MP4. Each streams its frames, so memory use is constant."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import GifImagePlugin, Image, ImageChops

from bellmax.envs.window import Window
from bellmax.errors import SettingError, format_missing_extra
from bellmax.file_io import PathLike, expand_path, replace_atomically

FrameWriter = Callable[[Image.Image], None]


class WindowClosedError(Exception):
    """Raised when the user closes the window, to end the playback."""


def open_frame_writer(out: PathLike | None, fps: float) -> AbstractContextManager[FrameWriter]:
    """Return a context manager that yields a writer for the video file `out`, or for a window if it is None."""
    if out is None:
        return _open_window(fps)
    path, writers = expand_path(out), {".gif": _open_gif, ".mp4": _open_mp4}
    if path.is_dir() or path.suffix.lower() not in writers:
        raise SettingError(f"out must be a .gif or .mp4 file, but got {str(path)!r}.")
    return writers[path.suffix.lower()](path, fps)


@contextmanager
def _open_window(fps: float) -> Iterator[FrameWriter]:
    def write_frame(frame: Image.Image) -> None:
        was_open = window.is_open
        window.show_frame(np.asarray(frame))
        if was_open and not window.is_open:
            raise WindowClosedError
        if not window.is_open:
            raise SettingError("There is no display for a window. Write a video: --out FILE.gif or --out FILE.mp4.")

    with closing(Window("Bellmax", fps)) as window:
        yield write_frame


@contextmanager
def _open_gif(path: Path, fps: float) -> Iterator[FrameWriter]:
    """Encode each frame's changed region directly, because Pillow's `save` buffers all frames."""
    previous, frame_count = None, 0

    def write_frame(frame: Image.Image) -> None:
        nonlocal previous, frame_count
        if previous is None:
            file.writelines(GifImagePlugin.getheader(Image.new("P", frame.size), info={"loop": 0})[0])
            box = (0, 0, *frame.size)
        else:
            box = ImageChops.difference(frame, previous).getbbox() or (0, 0, 1, 1)
        centiseconds = round(100 * (frame_count + 1) / fps) - round(100 * frame_count / fps)
        patch = frame.crop(box).quantize(method=Image.Quantize.FASTOCTREE)
        file.writelines(GifImagePlugin.getdata(patch, box[:2], duration=10 * centiseconds, include_color_table=True))
        previous, frame_count = frame, frame_count + 1

    with replace_atomically(path) as temp_path, temp_path.open("wb") as file:
        yield write_frame
        file.write(b";")


@contextmanager
def _open_mp4(path: Path, fps: float) -> Iterator[FrameWriter]:
    try:
        import av
    except ModuleNotFoundError as error:
        raise SettingError(format_missing_extra("An MP4, unlike a GIF,", "video")) from error

    def write_frame(frame: Image.Image) -> None:
        if not (codec := stream.codec_context).is_open:
            codec.width, codec.height = frame.size
        video.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(frame), "rgb24")))

    with replace_atomically(path) as temp_path, temp_path.open("wb") as file, av.open(file, "w", "mp4") as video:
        stream = video.add_stream("libx264", Fraction(fps).limit_denominator(1000), {"preset": "veryfast"})
        yield write_frame
        video.mux(stream.encode())
