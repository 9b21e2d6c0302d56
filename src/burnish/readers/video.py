"""A video as a stream of pictures at even times. One frame is in memory at a time."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from burnish.errors import InputError, import_extra

_SUFFIXES = {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".wmv", ".flv", ".ogv"}
# Playlists can name other files and addresses, so only plain containers are opened.
_CONTAINERS = "mov,mp4,matroska,webm,avi,mpeg,mpegts,asf,flv,ogg,gif"
_SECONDS_THAT_MAY_BE_MISSING = 1.0


def is_video(path: object) -> bool:
    return isinstance(path, str | Path) and Path(path).suffix.lower() in _SUFFIXES


def sampled_frames(path: str | Path, per_second: float, least_side: int) -> Iterator[tuple[float, Image.Image]]:
    """The upright picture on show at each multiple of 1 / `per_second`, with the time until which it stands."""
    av = import_extra("av", "video", "Reading video")
    if not Path(path).is_file():
        raise InputError(f"There is no video at {path}. Check the path.")
    taken, end = 0, 0.0
    try:
        with av.open(str(Path(path).absolute()), options={"format_whitelist": _CONTAINERS}) as container:
            if not container.streams.video:
                raise InputError(f"{path} has no picture track. Name a video.")
            stream = container.streams.video[0]
            stream.thread_type = "AUTO"
            for frame, end in _shown_until(container.decode(stream), 1 / float(stream.guessed_rate or 25)):
                if taken < end * per_second - 1e-6:
                    picture = _picture(frame, least_side)
                while taken < end * per_second - 1e-6:
                    taken += 1
                    yield taken / per_second, picture
            declared = _declared_seconds(container, stream)
    except av.FFmpegError as error:
        problem = f"is damaged or cut short after {end:.1f} s" if taken else "is not a video, or is cut short"
        raise InputError(f"{path} {problem} ({error.strerror}). Copy or export it again.") from error
    if not taken or end < declared - _SECONDS_THAT_MAY_BE_MISSING:
        raise InputError(f"{path} is cut short: it holds {end:.1f} s of {declared:.1f} s. Copy or export it again.")


def _shown_until(frames: Iterator[Any], usual_seconds: float) -> Iterator[tuple[Any, float]]:
    """Screen recordings hold one frame for long, so a frame ends only where the next begins."""
    shown, first, now = None, None, -usual_seconds
    for frame in frames:
        if first is None:
            first = frame.time or 0.0
        now = now + usual_seconds if frame.time is None else frame.time - first
        if shown is not None:
            yield shown, now
        shown = frame
    if shown is not None:
        yield shown, now + (float(shown.duration * shown.time_base) if shown.duration else usual_seconds)


def _picture(frame: Any, least_side: int) -> Image.Image:
    scale = min(1.0, 2 * least_side / min(frame.width, frame.height))
    picture = frame.to_image(width=round(frame.width * scale), height=round(frame.height * scale), interpolation="AREA")
    return picture.rotate(frame.rotation, expand=True) if frame.rotation else picture


def _declared_seconds(container: Any, stream: Any) -> float:
    if stream.duration:
        return float(stream.duration * stream.time_base)
    if tag := re.fullmatch(r"(\d+):(\d+):(\d+(?:\.\d+)?)", stream.metadata.get("DURATION", "")):  # Matroska, WebM
        ends_at = 3600 * int(tag[1]) + 60 * int(tag[2]) + float(tag[3])
        return ends_at - float((stream.start_time or 0) * stream.time_base)
    # A container's own length counts the sound too, which may go on after the picture.
    return container.duration / 1e6 if container.duration and len(container.streams) == 1 else 0.0
