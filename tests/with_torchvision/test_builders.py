"""Every builder makes the model that its name is read as, and trains with the printed lines."""

import pytest

pytest.importorskip("torchvision")

import torch
from torchvision.models import list_models
from torchvision_support import assert_trains_with_the_anchors_of, changed, pasted

import anchorkit as ak
from anchorkit.configs.trainers.torchvision import BUILDERS


def replaced_layers(model):
    return {name for name, p in model.named_parameters() if model.as_built.get(name) is not p}


def named(builder, **options):
    size = None if builder.startswith("ssd") else 64
    return ak.read_config(f"torchvision:{builder}", size=size, **options)


def test_no_builder_is_missing():
    import torchvision.models.detection as package

    assert set(list_models(package)) == {*BUILDERS, "fcos_resnet50_fpn"}


@pytest.mark.slow
@pytest.mark.parametrize("builder", BUILDERS)
def test_a_name_reads_as_its_model(detection, builder):
    live = ak.read_config(getattr(detection, builder)())
    assert live.detector == ak.read_config(f"torchvision:{builder}").detector
    assert live.problems == ()


@pytest.mark.slow
@pytest.mark.parametrize("builder", BUILDERS)
def test_with_the_same_counts_every_pretrained_weight_stays(detection, builder):
    config = changed(named(builder))
    model = pasted(config)
    assert replaced_layers(model) == set()
    assert_trains_with_the_anchors_of(config, model)


@pytest.mark.slow
@pytest.mark.parametrize("builder", BUILDERS)
def test_with_other_counts_and_classes_only_the_last_layers_are_new(detection, builder):
    config = changed(named(builder, classes=3), recounted=True)
    model = pasted(config)
    last = ("cls_logits", "bbox_reg", "bbox_pred", "module_list", "box_predictor", "mask_predictor")
    assert all(any(word in name for word in last) for name in replaced_layers(model))
    assert_trains_with_the_anchors_of(config, model)
    again = ak.read_config(model)
    assert (again.detector, again.classes, again.problems) == (config.detector, 3, ())


@pytest.mark.slow
@pytest.mark.parametrize(
    "builder", ["fasterrcnn_mobilenet_v3_large_fpn", "retinanet_resnet50_fpn", "ssd300_vgg16"]
)
def test_the_model_can_still_be_scripted(detection, builder):
    config = named(builder, classes=2)
    model = pasted(changed(config, recounted=True), from_scratch=True)
    del model.as_built
    assert torch.jit.script(model).transform.max_size == config.input_size[0]
