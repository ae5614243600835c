import numpy as np
import pytest

pytest.importorskip("torch", reason="the tests of the loss need the `torch` extra")

import torch
from layer_support import every_golden, golden, sorted_rows
from layer_support_torch import assert_golden_loss, evaluate, leaves

from anchorkit.head.spec import make_grid, slot_counts
from anchorkit.nn import YoloLoss
from anchorkit.nn.batch import collect_matches


@every_golden
def test_loss_and_gradient(name, device):
    case = golden(name)
    assert_golden_loss(YoloLoss(case.head, **case.loss_settings), case, device)


@every_golden
def test_matches_and_ignored_slots(name, device):
    case = golden(name)
    criterion = YoloLoss(case.head, **case.loss_settings)
    outputs = leaves(case.raw, device)
    targets = torch.tensor([*case["targets"].tolist(), [-1.0] * 6], device=device)
    grid = make_grid(case.head, case.input_wh, like=targets)
    batch, _ = criterion._batch(outputs, targets, grid, is_early=False)
    if case.head.flavour == "v5":
        matched = collect_matches(batch, *batch.match_table())
        ignored = torch.zeros_like(matched.positive)
    else:
        matched, ignored = criterion.settings.assign(batch)

    level, image, anchor, row, column, target = case["assign"].T
    starts = np.cumsum([0, *slot_counts(case.head, case.input_wh)])
    width, height = np.array(case.input_wh)[:, None] // case["strides"][level]
    key = image * starts[-1] + starts[level] + (anchor * height + row) * width + column
    got = [values[matched.active].cpu() for values in (matched.key, matched.target)]
    assert sorted_rows(*got) == sorted_rows(key, target)
    want = [flags.reshape(len(flags), -1) for flags in case.per_level("ignore")]
    np.testing.assert_array_equal(ignored.cpu(), np.concatenate(want, 1))


@every_golden
def test_mean_iou_of_the_matches(name, device):
    case = golden(name)
    ious = []
    for level, *place, target in case["assign"]:
        a = case[f"boxes_{level}"][tuple(place)].astype(float)
        b = case["targets"][target, 2:] * np.tile(case.input_wh, 2)
        sides = np.minimum((a[2:] + b[2:]) / 2 - abs(a[:2] - b[:2]), np.minimum(a[2:], b[2:]))
        overlap = sides.clip(0).prod()
        ious.append(overlap / (a[2:].prod() + b[2:].prod() - overlap))
    criterion = YoloLoss(case.head, **case.loss_settings)
    numbers, _ = evaluate(criterion, leaves(case.raw, device), case["targets"])
    np.testing.assert_allclose(numbers[4], sum(ious) / max(len(ious), 1), atol=1e-5)
