import os
import subprocess
import sys

import numpy as np
import pytest

pytest.importorskip("torch", reason="the tests of the example need the `example` extra")

import torch
import torch.distributed as dist
import train
from evaluation import mean_average_precision
from image_data import as_tensor, augmented_batch, generated_shapes, read_images
from layer_support import detection_rows
from PIL import Image
from tiny_net import TinyNet, load

import anchorkit as ak
from anchorkit.nn import YoloLoss

FLAVOURS = ["v2", "v3", "v4", "v5"]


@pytest.fixture(scope="module")
def shapes():
    return generated_shapes(size=128, count=400)


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """The net is too small to gain from more, and they stall each other on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module", params=FLAVOURS)
def trained(request, shapes):
    return train.train(shapes, train.fit_head(shapes, request.param), steps=1000)


@pytest.mark.slow
def test_each_default_loss_learns_the_shapes(trained):
    assert trained.map50 > 0.9


@pytest.mark.slow
def test_onnx_exports_detect_what_torch_does(trained, shapes, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    model, images = trained.model, as_tensor(shapes.images[:2]).contiguous() / 255

    class RawAndDecoded(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, images):
            outputs = self.model(images)
            return *outputs, model.head.decode(outputs)

    torch.onnx.export(RawAndDecoded().eval(), (images,), tmp_path / "model.onnx", dynamo=True)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    *raw, decoded = session.run(None, {"images": images.numpy()})
    options = {"conf_thresh": 0.25, "image_wh": 128, "input_size": 128}
    want = detection_rows(model.head.detect(model(images), **options))
    assert len(want)
    for outputs in (raw, decoded):
        got = detection_rows(model.head.detect(outputs, **options))
        np.testing.assert_allclose(got, want, atol=1e-3)


def test_the_labels_themselves_score_1_and_half_of_them_a_half(shapes):
    held_out = shapes.split()[1]
    perfect = [
        ak.Detections(rows[:, 1:], np.ones(len(rows)), rows[:, 0]) for rows in held_out.labels
    ]
    assert mean_average_precision(perfect, held_out) == pytest.approx((1, 1))
    nothing = ak.Detections(np.empty((0, 4)), np.empty(0), np.empty(0))
    half = mean_average_precision(perfect[:50] + [nothing] * 50, held_out)
    assert half == pytest.approx((0.5, 0.5), abs=0.07)


def test_boxes_stay_on_their_objects_through_reading_and_augmentation(tmp_path):
    for folder in ("images", "labels"):
        (tmp_path / folder).mkdir()
    for index, (w, h) in enumerate([(200, 100), (100, 200)]):
        pixels = np.zeros((h, w), dtype=np.uint8)
        pixels[h // 5 : h // 2, w // 10 : w // 2] = 255
        Image.fromarray(pixels).save(tmp_path / "images" / f"{index}.png")
        (tmp_path / "labels" / f"{index}.txt").write_text("0 0.3 0.35 0.4 0.3\n")
    images, targets = augmented_batch(read_images(ak.read_boxes(tmp_path), 96), np.arange(20))
    assert len(targets) > 12
    for image, _, *box in targets.tolist():
        rows, columns = np.nonzero(images[int(image), 0].numpy() > 128)
        low, high = np.array([columns.min(), rows.min()]), np.array([columns.max(), rows.max()]) + 1
        np.testing.assert_allclose(np.multiply(box, 96), [*(low + high) / 2, *high - low], atol=1.5)


def gradients(flavour):
    data = generated_shapes(size=192, count=16)
    head = train.fit_head(data, flavour)
    torch.manual_seed(0)
    model = TinyNet(head).eval()  # batch norm's statistics would be each process's own
    parallel, criterion = train.replicate(model), YoloLoss(head, distributed=dist.is_initialized())
    train.backward(parallel, criterion, data, np.arange(5), seen=0, mixed_precision=False)
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])


@pytest.mark.slow
def test_two_processes_give_one_processs_gradients(tmp_path):
    torchrun(__file__, tmp_path / "gradients.pt")
    for flavour, got in torch.load(tmp_path / "gradients.pt").items():
        want = gradients(flavour)
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5 * want.abs().max().item())


@pytest.mark.slow
def test_the_script_runs_under_torchrun_and_saves_a_model(tmp_path):
    printed = torchrun(train.__file__, "--size", 64, "--steps", 3, "--save", tmp_path / "model.pt")
    assert printed.count("mAP50 ") == 1
    model, data = load(tmp_path / "model.pt"), generated_shapes(size=64)
    assert model.head == train.fit_head(data, "v5")


def torchrun(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    on_loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = {
        **os.environ,
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [*launcher, *on_loopback, *map(str, arguments)]
    run = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert run.returncode == 0, run.stderr
    return run.stdout


if __name__ == "__main__":
    train.join_processes()
    found = {flavour: gradients(flavour) for flavour in FLAVOURS}
    if dist.get_rank() == 0:
        torch.save(found, sys.argv[1])
    train.leave_processes()
