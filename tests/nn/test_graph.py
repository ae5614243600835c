"""What a GPU needs of the loss, shown without one: one graph, fixed shapes, no waiting."""

import os
import shutil

import numpy as np
import pytest

pytest.importorskip("torch", reason="the tests of the loss need the `torch` extra")

import torch
from layer_support import every_golden, golden, random_outputs, random_targets
from layer_support_torch import (
    assert_golden_loss,
    assert_same_gradients,
    evaluate,
    leaves,
    needs_gpu,
)
from torch.torch_version import TorchVersion
from torch.utils._python_dispatch import TorchDispatchMode

from anchorkit import AnchorkitError
from anchorkit.nn import YoloLoss
from anchorkit.nn import loss as loss_module

EVERY_BRANCH = [
    "v2_scales",
    "v2_no_bias_match",
    "v3_truth_thresh",
    "v4_ciou_new_coords",
    "v5_focal_four_levels",
]

needs_compiler = pytest.mark.skipif(
    torch.__version__ < loss_module.MIN_TORCH_TO_COMPILE, reason="this torch is too old to compile"
)


@pytest.fixture
def counting_backend():
    """A fresh compiler. It takes seconds to import, so only the tests that compile do that."""
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    return CompileCounterWithBackend


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.devices = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [arg for arg in torch.utils._pytree.tree_leaves(args) if torch.is_tensor(arg)]
        self.devices |= {tensor.device.type for tensor in tensors if tensor.ndim}
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", EVERY_BRANCH)
def test_a_step_needs_no_value_on_the_host_and_sends_none(name):
    """Meta tensors hold no values, so reading one, or taking a shape from one, raises."""
    case = golden(name)
    criterion = YoloLoss(case.head, **case.loss_settings)
    outputs = leaves(case.raw, "meta", torch.float16)
    targets = torch.tensor(case["targets"], device="meta")
    criterion(outputs, targets)
    with Recorder() as recorder:
        criterion(outputs, targets, seen=0).total.backward()
    assert recorder.devices == {"meta"}
    assert all(raw.grad.shape == raw.shape for raw in outputs)


def test_only_a_torch_that_is_too_old_refuses_to_compile(monkeypatch):
    head = golden("v5_basic").head
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.11.0+cu128"))
    assert YoloLoss(head, compile=True).compiled
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.3.1+cu121"))
    assert not YoloLoss(head).compiled
    with pytest.raises(AnchorkitError, match=r"needs torch 2\.4 or later, and this is 2\.3\.1"):
        YoloLoss(head, compile=True)


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize("name", EVERY_BRANCH)
def test_the_whole_call_compiles_to_one_graph(name, counting_backend):
    case, counter = golden(name), counting_backend("aot_eager")
    criterion = YoloLoss(case.head, **case.loss_settings)
    assert_golden_loss(torch.compile(criterion, fullgraph=True, backend=counter), case, "cpu")
    assert counter.frame_count == 1


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize("name", ["v4_stock_ciou", "v5_basic"])
def test_the_switch_takes_any_size_and_count_in_a_few_graphs(name, monkeypatch, counting_backend):
    head, rng, counter = (
        golden(name).head,
        np.random.default_rng(0),
        counting_backend("eager"),
    )
    compiled = torch.compile(YoloLoss._terms, fullgraph=True, backend=counter)
    monkeypatch.setattr(loss_module, "_compiled_terms", lambda: compiled)
    switched, eager = YoloLoss(head, compile=True), YoloLoss(head)
    for step in range(12):
        n_images = 3 if step % 5 < 4 else 2
        outputs = leaves(random_outputs(rng, head, n_images, (64 + 32 * step, 448 - 32 * step)))
        targets = random_targets(rng, step * 30, n_images, head.classes)
        got, want = evaluate(switched, outputs, targets), evaluate(eager, outputs, targets)
        np.testing.assert_allclose(got[0], want[0], rtol=1e-5)
        assert_same_gradients(got[1], want[1])
    # Old compilers make one more graph when the longer side changes from height to width.
    assert counter.frame_count <= (5 if torch.__version__ < "2.13" else 4)


@pytest.mark.slow
@needs_compiler
@pytest.mark.skipif(
    not (os.environ.get("CI") and shutil.which("g++")), reason="slow: runs with CI=1 and g++"
)
@pytest.mark.usefixtures("counting_backend")
def test_generated_code_keeps_the_float32_cell_rule():
    case = golden("v5_cell_edges")
    assert_golden_loss(YoloLoss(case.head, compile=True, **case.loss_settings), case, "cpu")


@needs_gpu
@needs_compiler
@every_golden
@pytest.mark.usefixtures("counting_backend")
def test_goldens_in_a_cuda_graph(name):
    case = golden(name)
    criterion = YoloLoss(case.head, compile=True, **case.loss_settings)
    for _ in ("warm up", "record", "replay", "replay"):
        assert_golden_loss(criterion, case, "cuda")


@needs_gpu
@pytest.mark.parametrize("name", EVERY_BRANCH)
def test_cuda_sees_no_synchronisation(name):
    case = golden(name)
    criterion = YoloLoss(case.head, **case.loss_settings)
    outputs, targets = leaves(case.raw, "cuda"), torch.tensor(case["targets"], device="cuda")
    criterion(outputs, targets)
    torch.cuda.set_sync_debug_mode("error")
    try:
        criterion(outputs, targets).total.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(raw.grad.isfinite().all() for raw in outputs)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.13", reason="compiling decode is tested from torch 2.13")
@pytest.mark.parametrize("names_size", [False, True])
@pytest.mark.usefixtures("counting_backend")
def test_decode_compiles_to_one_graph(names_size):
    case = golden("v4_diou_wide")
    decode = torch.compile(case.head.decode, fullgraph=True, backend="eager")
    want = case.head.decode(case.raw)
    got = decode(leaves(case.raw), input_size=case.input_wh if names_size else None)
    np.testing.assert_allclose(got.detach(), want, rtol=1e-5, atol=1e-4)
