"""Model YAMLs with the layout of YOLOv5, for any run of levels."""

DOWN = "Conv, [{}, 3, 2]"
UP = "nn.Upsample, [None, 2, 'nearest']"


def model_text(strides=(8, 16, 32), comments=False):
    """With the default strides the layers have the numbers of yolov5n.yaml."""
    rows, taps = [], {}

    def add(source, module, stride=None):
        note = f"  # {len(rows)}-P{stride.bit_length() - 1}/{stride}" if stride and comments else ""
        rows.append(f"  - [{source}, 1, {module}]{note}\n")
        return len(rows) - 1

    add(-1, DOWN.format(8), 2)
    for stride in (2**i for i in range(2, strides[-1].bit_length())):
        add(-1, DOWN.format(4 * stride), stride)
        taps[stride] = add(-1, f"C3, [{4 * stride}]")
    outputs = [add(-1, f"SPPF, [{4 * strides[-1]}, 5]")]
    n_backbone = len(rows)
    for stride in strides[-2::-1]:
        taps[2 * stride] = add(-1, f"Conv, [{4 * stride}, 1, 1]")
        add(-1, UP)
        add([-1, taps[stride]], "Concat, [1]")
        outputs = [add(-1, f"C3, [{4 * stride}, False]")]
    for stride in strides[1:]:
        add(-1, DOWN.format(2 * stride))
        add([-1, taps[stride]], "Concat, [1]")
        outputs.append(add(-1, f"C3, [{4 * stride}, False]"))
    add(outputs, "Detect, [nc, anchors]")
    anchors = "".join(f"  - [{s},{2 * s}, {3 * s},{3 * s}]  # stride {s}\n" for s in strides)
    return (
        f"nc: 2\ndepth_multiple: 1.0\nwidth_multiple: 1.0\nanchors:\n{anchors}\n"
        f"backbone:\n{''.join(rows[:n_backbone])}\nhead:\n{''.join(rows[n_backbone:])}"
    )
