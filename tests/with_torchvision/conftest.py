"""These tests need torchvision. `.ci/run` runs them again in an environment that has it."""

from types import SimpleNamespace

import pytest


@pytest.fixture(scope="session")
def detection():
    """torchvision's real builders. Their backbones are shallower, to save time, but give the same
    feature maps. `weights="DEFAULT"` downloads nothing, and leaves the layers in `as_built`."""
    from torchvision.models import detection, list_models, resnet, vgg

    def shallow_resnet(norm_layer=None, **_):
        return resnet.ResNet(resnet.Bottleneck, [1, 1, 1, 1], norm_layer=norm_layer)

    def vgg_without_classifier(**_):
        return SimpleNamespace(features=vgg.make_layers(vgg.cfgs["D"]))

    def offline(build):
        def builder(weights=None, weights_backbone=None, **arguments):
            model = build(weights=None, weights_backbone=None, **arguments)
            model.as_built = dict(model.named_parameters())
            return model

        return builder

    with pytest.MonkeyPatch.context() as patch:
        for module in ("faster_rcnn", "fcos", "keypoint_rcnn", "mask_rcnn", "retinanet"):
            patch.setattr(getattr(detection, module), "resnet50", shallow_resnet)
        patch.setattr(detection.ssd, "vgg16", vgg_without_classifier)
        for name in list_models(detection):
            patch.setattr(detection, name, offline(getattr(detection, name)))
        yield detection
