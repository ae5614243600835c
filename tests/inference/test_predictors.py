import numpy as np
import pytest
from models_support import RED_SQUARE_BOX, raw_outputs, red_square, write_onnx, write_v8

import anchorkit as ak
from anchorkit.inference.predictors import Frame, Thresholds, in_parallel, open_predictor

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnx")


@pytest.fixture
def v8(tmp_path):
    return open_predictor(write_v8(tmp_path / "m.onnx"))


def test_nms_is_applied_again_to_the_candidates(v8):
    frame = Frame("two", lambda: red_square(xyxy=(80, 32, 112, 48)))  # two cells, at an IoU of 0.5
    candidates = v8.candidates(frame, Thresholds(conf_thresh=1e-5, multi_label=True))
    assert len(candidates.confidence) == 2 * (96 + 24)
    sure = candidates.above(0.5)
    assert [len(sure.kept(*each)) for each in ((0.7,), (0.4,), (0.7, 1))] == [2, 1, 1]
    np.testing.assert_array_equal(sure.detections().xyxy, v8.predict(frame, Thresholds()).xyxy)


def test_a_smaller_size_lies_inside_a_fixed_input(v8):
    opened = []
    frame = Frame("a", lambda: opened.append(1) or red_square((192, 128), (64, 32, 96, 64)))
    small = v8.at_size((48, 32))
    assert (small.scale(frame.wh), v8.scale(frame.wh)) == ((0.25, 0.25), (0.5, 0.5))
    found = small.predict(frame, Thresholds())
    np.testing.assert_allclose(found.xyxy, [[32, 16, 128, 112]], atol=1e-3)
    assert len(v8.predict(frame, Thresholds())) and opened == [1]
    with pytest.raises(ak.ModelError, match="dynamic=True"):
        v8.at_size(128)


def test_reach(v8, tmp_path):
    assert v8.reaches(np.array([[480, 9], [9, 481]])).tolist() == [True, False]
    v5 = open_predictor(write_onnx(tmp_path / "v5.onnx"))
    assert v5.reaches(np.array([[236, 476], [240, 400]])).tolist() == [True, False]


def test_a_folder_of_saved_outputs_needs_no_pixels(tmp_path, yaml):
    (tmp_path / "out").mkdir()
    np.savez(tmp_path / "out" / "Red.npz", *raw_outputs())
    saved = open_predictor(tmp_path / "out", config=yaml)
    found = saved.predict(Frame("images/red.png", wh=(192, 96)), Thresholds())
    np.testing.assert_allclose(found.xyxy, [RED_SQUARE_BOX], atol=1e-3)
    with pytest.raises(ak.AnchorkitError, match=r"blue\.npz") as caught:
        saved.predict(Frame("blue.png"), Thresholds())
    assert not isinstance(caught.value, ak.ModelError)


def test_saved_final_detections_keep_classes_that_the_first_image_lacks(tmp_path):
    frames = [Frame(f"{class_id}.jpg", wh=(64, 64)) for class_id in range(12)]
    for class_id in range(12):
        np.save(tmp_path / f"{class_id}.npy", [[[8, 8, 40, 40, 0.9, class_id]] + [[0] * 6] * 99])
    saved = open_predictor(tmp_path, size=64)
    found = in_parallel(lambda frame: saved.predict(frame, Thresholds()).class_id.item(), frames)
    assert (list(found), saved.classes, saved.has_candidates) == (list(range(12)), None, False)


def test_a_gpu_is_tried_but_never_a_remote_provider(tmp_path, monkeypatch):
    path, asked, real = write_v8(tmp_path / "m.onnx"), [], onnxruntime.InferenceSession

    def session(model, options, providers, **more):
        asked.append(providers)
        if providers != ["CPUExecutionProvider"]:
            raise RuntimeError("no device")
        return real(model, options, providers, **more)

    offered = [f"{name}ExecutionProvider" for name in ("Azure", "CUDA", "CPU")]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: offered)
    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    assert len(open_predictor(path).predict(Frame("a", red_square), Thresholds())) == 1
    assert asked == [offered[1:], offered[2:]]


def test_in_parallel_keeps_the_order_and_reads_little_ahead():
    items = iter(range(100))
    results = in_parallel(str, items)
    assert next(results) == "0" and next(items) == 3
    assert list(results) == [str(i) for i in range(1, 100) if i != 3]
