"""Maps the frame numbers of a track file to the frame indices of a video or frame directory."""

from collections.abc import Callable

from reid_dist.data.tracks.cameras import FrameReader
from reid_dist.data.tracks.frame_directory import FrameDirectoryReader
from reid_dist.data.tracks.track_file import TrackFile
from reid_dist.errors import UserError


def resolve_frame_indices(
    track_file: TrackFile, reader: FrameReader, first_frame: int | None, stride: int, notes: list[str]
) -> Callable[[int], int]:
    """Return a function from frame number to frame index, and append each unverified assumption to `notes`.

    `first_frame` is the number of the first frame that the tracker read, and `stride` is its `vid_stride`.
    """
    path, is_ultralytics = track_file.path, track_file.path.is_dir()
    minimum, maximum = (track_file.boxes.select_values(f"{function}(frame)")[0] for function in ("min", "max"))
    may_be_positions = not (is_ultralytics or track_file.is_ground_truth) and maximum <= reader.frame_count
    if isinstance(reader, FrameDirectoryReader) and may_be_positions and first_frame is None and not reader.is_padded:
        raise UserError(
            f"The file numbers in {reader.path} are not zero-padded, so the frame order of {path} is ambiguous: boxmot "
            "reads 10.jpg before 9.jpg. Pad the names and track again or, if the tracker read them in numeric order, "
            "pass --first-frame with the number of its first frame."
        )
    if isinstance(reader, FrameDirectoryReader) and first_frame is None and stride == 1:
        index_by_number = {number: index for index, number in enumerate(reader.numbers)}
        is_consecutive = reader.numbers[0] <= 1 and reader.numbers == sorted(index_by_number)
        is_consecutive &= reader.numbers[-1] - reader.numbers[0] == reader.frame_count - 1
        is_named_after_images = is_ultralytics and any((path / f"{stem}.txt").is_file() for stem in reader.stems)
        if is_named_after_images or not is_consecutive:
            if index_by_number.keys() >= set(track_file.boxes.select_values("frame")):
                if not is_named_after_images and maximum <= reader.frame_count:
                    notes.append(
                        f"The frame numbers of {path} are matched to the file names in {reader.path}. "
                        "If they count the images from 1, as in boxmot's output, pass --first-frame 1."
                    )
                return index_by_number.__getitem__
            notes.append(
                f"The frame numbers of {path} do not match the file names in {reader.path}, and are positions."
            )
    origin = min(minimum, 1) if first_frame is None else first_frame
    if minimum < origin:
        raise UserError(f"{path} has boxes in frame {minimum}, but --first-frame numbers {reader.path} from {origin}.")
    # Of each `stride` frames, boxmot reads the first and Ultralytics the last.
    offset = stride - 1 if is_ultralytics else 0
    if first_frame is None and origin == 0:
        notes.append(f"{path} has a frame 0, so its frame numbers start at 0.")
    elif first_frame is None and not is_ultralytics and maximum != reader.frame_count:
        notes.append(f"The frame numbers of {path} are assumed to start at 1. Otherwise, pass --first-frame 0.")
    if stride == 1 and maximum - origin < (reader.frame_count + 1) // 2 < reader.frame_count:
        notes.append(
            f"{path} ends at frame {maximum:,}, but {reader.path} has {reader.frame_count:,} frames. "
            "If the tracker skipped frames, pass its --vid-stride."
        )
    return lambda frame: (frame - origin) * stride + offset
