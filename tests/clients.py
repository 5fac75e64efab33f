"""Run ONNX models in third-party inference libraries, in a separate process.

`clients.py features|ultralytics FILE.onnx FRAME.npz OUT.npz` or `clients.py tracks FILE.onnx VIDEO.npz OUT.npz`.
"""

import importlib
import os
import sys
from pathlib import Path

import numpy as np

# Prevent boxmot from installing its pinned onnxruntime, and disable onnxruntime and OpenVINO telemetry.
os.environ.update(PIP_NO_INDEX="1", UV_OFFLINE="1", ORT_DISABLE_TELEMETRY="1", CI="true")
sys.modules["openvino_telemetry"] = None

importlib.import_module("boxmot.utils.checks").RequirementsChecker.check_packages = lambda *_, **__: None


def embed_with_each_client(model_path, inputs):
    import cv2
    import onnxruntime
    import openvino
    from boxmot.reid.core.runtime import ReID

    frame, boxes = inputs["frame"], inputs["boxes"]
    opencv_network = cv2.dnn.readNetFromONNX(model_path)
    crops = [frame[top:bottom, left:right] for left, top, right, bottom in boxes]
    blob = cv2.dnn.blobFromImages(crops, 1 / 255, swapRB=True)
    mean, std = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    images = (blob - mean) / std
    session = onnxruntime.InferenceSession(model_path)
    openvino_model = openvino.Core().compile_model(model_path, "CPU")
    boxmot_model = ReID(model_path).model
    outputs = {}
    for batch_size in 1, len(images):
        opencv_network.setInput(images[:batch_size])
        outputs[f"OpenCV {batch_size}"] = opencv_network.forward()
        outputs[f"onnxruntime {batch_size}"] = session.run(None, {"images": images[:batch_size]})[0]
        outputs[f"OpenVINO {batch_size}"] = openvino_model(images[:batch_size])[0]
        outputs[f"boxmot {batch_size}"] = boxmot_model.get_features(boxes[:batch_size], frame)
    return outputs


def embed_with_ultralytics(model_path, inputs):
    """Run the Ultralytics re-ID encoder. Boxes are center x, center y, width, height."""
    # Disable its telemetry, update checks and package installation, and keep its settings in the test's directory.
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(Path(model_path).parent))
    from ultralytics.trackers.utils.reid import ReID

    return {"features": np.stack(ReID(model_path, device="cpu")(inputs["frame"], inputs["boxes"]))}


def track_with_botsort(model_path, inputs):
    """Return an (identity, track ID) row per tracked detection, with and without appearance features."""
    from boxmot import BotSort

    outputs = {}
    for mode, use_embeddings in ("appearance", True), ("motion", False):
        tracker = BotSort(reid_weights=model_path, use_embeddings=use_embeddings, use_cmc=False, proximity_thresh=1.0)
        rows = []
        for frame_index, frame in enumerate(inputs["frames"]):
            frame_boxes = inputs["boxes"][inputs["boxes"][:, 0] == frame_index]
            detections = np.column_stack(
                [frame_boxes[:, 2:], np.full(len(frame_boxes), 0.9), np.zeros(len(frame_boxes))]
            )
            tracks = np.asarray(tracker.update(detections.astype("f"), frame))
            rows += [(frame_boxes[int(track[7]), 1], track[4]) for track in tracks]
        outputs[mode] = np.array(rows, int)
    return outputs


if __name__ == "__main__":
    task, model_path, input_path, output_path = sys.argv[1:]
    tasks = {"features": embed_with_each_client, "tracks": track_with_botsort, "ultralytics": embed_with_ultralytics}
    np.savez(output_path, **tasks[task](model_path, dict(np.load(input_path))))
