"""Displays rendered frames with pygame."""

from typing import Any

import numpy as np


class Window:
    """Opens at the first frame and limits the rate to `fps`. It is disabled without a display, or once closed."""

    def __init__(self, title: str, fps: float, zoom: int = 1) -> None:
        self._title, self._fps, self._zoom = title, fps, zoom
        self._surface: Any = None
        self._is_enabled = True

    @property
    def is_open(self) -> bool:
        return self._surface is not None

    def show_frame(self, frame: np.ndarray) -> None:
        """Display `frame`, a uint8 array of shape (height, width, 3)."""
        if not self._is_enabled:
            return
        import pygame

        if self._surface is None:
            pygame.display.init()
            if pygame.display.get_driver() in ("offscreen", "dummy"):
                self._is_enabled = False
                return
            self._surface = pygame.display.set_mode((frame.shape[1] * self._zoom, frame.shape[0] * self._zoom))
            pygame.display.set_caption(self._title)
            self._clock = pygame.time.Clock()
        self._surface.blit(pygame.transform.scale_by(pygame.surfarray.make_surface(frame.swapaxes(0, 1)), self._zoom))
        pygame.display.flip()
        self._clock.tick(self._fps)
        if any(event.type == pygame.QUIT for event in pygame.event.get()):
            self.close()
            self._is_enabled = False

    def close(self) -> None:
        if self._surface is not None:
            import pygame

            pygame.display.quit()
            self._surface = None
