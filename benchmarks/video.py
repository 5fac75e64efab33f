"""Measures the rate of `manifest --tracks` beside bare decoding."""

import math
import tempfile
import time
from fractions import Fraction
from pathlib import Path

import numpy as np

from benchmarks.harness import BenchmarkRun
from reid_dist.errors import is_installed

WIDTH, HEIGHT, FRAME_RATE = 1920, 1080, 30
BOXES_PER_FRAME, FRAMES_PER_TRACK = 8, 300


def benchmark_video(benchmark: BenchmarkRun) -> None:
    """Measure frames per CPU-second, summed over all threads, on a minute of H.264."""
    if not (is_installed("av") and benchmark.includes_case("video")):
        return
    with tempfile.TemporaryDirectory() as directory:
        write_video(video := Path(directory, "camera.mp4"), frame_count := 60 * FRAME_RATE)
        write_tracks(video.with_suffix(".txt"), frame_count)
        for task in "bare decoding", "decoding to RGB", "cropping", "cropping again":
            benchmark.measure_case(f"video, {task}", "frames/CPU-s", measure_frame_rate, task, video, frame_count)


def write_video(path: Path, frame_count: int, noise_amplitude: int = 24) -> None:
    """Encode one second of a panning texture as H.264, and repeat its packets up to `frame_count` frames."""
    import av

    noise = np.random.default_rng(0).integers(0, noise_amplitude + 1, (HEIGHT // 4, WIDTH // 2, 3), np.uint8)
    texture = (100 + noise).repeat(4, 0).repeat(4, 1)
    with av.open(clip := path.with_suffix(".clip.mp4"), "w") as container:
        stream = container.add_stream("libx264", FRAME_RATE, {"preset": "veryfast", "b": "8M"})
        stream.codec_context.width, stream.codec_context.height = WIDTH, HEIGHT
        for index in range(FRAME_RATE):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(texture[:, 3 * index : 3 * index + WIDTH].copy())))
        container.mux(stream.encode())
    with av.open(clip) as source, av.open(path, "w") as container:
        copy = container.add_stream_from_template(source.streams.video[0])
        packets = [(bytes(p), p.pts, p.dts, p.is_keyframe) for p in source.demux() if p.size]
        time_base = source.streams.video[0].time_base or Fraction(1)
        for second in range(frame_count // FRAME_RATE):
            for content, pts, dts, is_keyframe in packets:
                packet = av.Packet(content)
                packet.pts, packet.dts = (int((value or 0) + second / time_base) for value in (pts, dts))
                packet.stream, packet.time_base, packet.is_keyframe = copy, time_base, is_keyframe
                container.mux(packet)


def write_tracks(path: Path, frame_count: int) -> None:
    """Write a MOT file with `BOXES_PER_FRAME` moving boxes of about 100x250 pixels in each frame."""
    with path.open("w") as file:
        for frame in range(1, frame_count + 1):
            for slot in range(BOXES_PER_FRAME):
                generation, age = divmod(frame + 37 * slot, FRAMES_PER_TRACK)
                track_id, height = generation * BOXES_PER_FRAME + slot, 250 + 50 * math.sin(frame / 40 + slot)
                left = 1700 * abs(slot % 2 - age / FRAMES_PER_TRACK)
                file.write(f"{frame},{track_id},{left},{90 * slot},{0.4 * height},{height},0.9,0,-1\n")


def measure_frame_rate(task: str, video: Path, frame_count: int) -> float:
    """Return the frames per CPU-second of `task`."""
    import av

    import reid_dist.data.datasets.manifest_command  # imported before timing, as av is

    start = time.process_time()
    if task.startswith("cropping"):
        reid_dist.manifest(video, video.with_suffix(".csv"), tracks=video.with_suffix(".txt"), crops=video.parent)
    else:
        reformatter = av.video.reformatter.VideoReformatter()
        with av.open(video) as container:
            container.streams.video[0].codec_context.thread_type = "AUTO"
            for frame in container.decode(video=0):
                if task == "decoding to RGB":
                    reformatter.reformat(frame, format="rgb24", threads=1)
    return frame_count / (time.process_time() - start)
