"""Image ops against PyTorch, where Apple's tests are few, loose or need TensorFlow."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from op_calls import call, noise, predict
from torch.testing import assert_close

from ckpt_run.running.devices import works


@pytest.mark.parametrize("pad_type", ["same", "valid"])
def test_conv_transpose_is_the_gradient_of_conv(pad_type):
    for size, kernel, stride, dilation in itertools.product([7, 8], [1, 2, 3], [1, 2, 3], [1, 2]):
        x = noise(2, 4, size, 9).requires_grad_()
        shared = {"weight": noise(6, 2, kernel, 2, seed=1), "pad_type": pad_type, "groups": 2}
        shared |= {"strides": [stride, 2], "dilations": [dilation, 1]}
        y = call("conv", x=x, **shared)
        upstream = noise(*y.shape, seed=2)
        (expected,) = torch.autograd.grad(y, x, upstream)
        actual = call("conv_transpose", x=upstream, output_shape=list(x.shape), **shared)
        assert_close(actual, expected)


@pytest.mark.parametrize("device", ["cpu", "cuda", "mps"])
@pytest.mark.parametrize(
    ("name", "plain"), [("conv", F.conv2d), ("conv_transpose", F.conv_transpose2d)]
)
def test_a_convolution_keeps_all_of_float32(name, plain, device):
    if not works(device):
        pytest.skip(f"needs {device}")
    x, weight = noise(4, 64, 32, 32), noise(64, 64, 3, 3, seed=1)
    setting = torch.backends.cudnn.conv.fp32_precision
    found = call(name, x=x.to(device), weight=weight.to(device)).cpu()
    exact = plain(x.double(), weight.double())
    assert (found - exact).norm() < 1e-5 * exact.norm()
    assert torch.backends.cudnn.conv.fp32_precision == setting


@pytest.mark.parametrize("ceil_mode", [False, True])
def test_pooling_matches_pytorch(ceil_mode):
    for size, kernel, stride, pad in itertools.product([5, 6, 7], [2, 3], [1, 2], [0, 1]):
        x = noise(2, 3, size, size + 1) - 2  # negative, so that zero padding would win a maximum
        ours = {"x": x, "kernel_sizes": [kernel] * 2, "strides": [stride] * 2, "pad": [pad] * 4}
        ours |= {"pad_type": "custom", "ceil_mode": ceil_mode}
        theirs = x, kernel, stride, pad
        assert_close(call("max_pool", **ours), F.max_pool2d(*theirs, ceil_mode=ceil_mode))
        for exclude in False, True:
            assert_close(
                call("avg_pool", exclude_padding_from_average=exclude, **ours),
                F.avg_pool2d(*theirs, ceil_mode=ceil_mode, count_include_pad=not exclude),
            )


@pytest.mark.parametrize("scale", [(2, 3), (2.5, 1.5), (0.5, 0.75)])
def test_upsampling_matches_pytorch(scale):
    x = noise(2, 3, 6, 9)
    factors = {"scale_factor_height": scale[0], "scale_factor_width": scale[1]}
    size = int(6 * scale[0]), int(9 * scale[1])
    assert_close(call("upsample_nearest_neighbor", x=x, **factors), F.interpolate(x, size))
    assert_close(
        call("resize_nearest_neighbor", x=x, target_size_height=size[0], target_size_width=size[1]),
        F.interpolate(x, size, mode="nearest-exact"),
    )
    for align in False, True:
        assert_close(
            call("upsample_bilinear", x=x, align_corners=align, **factors),
            F.interpolate(x, size, mode="bilinear", align_corners=align),
        )


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize(
    ("ours", "theirs", "align"),
    [
        ("constant", "zeros", True),
        ("constant", "zeros", False),
        ("border", "border", False),
        ("reflection", "reflection", True),
        ("symmetric", "reflection", False),
    ],
)
def test_resample_matches_grid_sample(mode, ours, theirs, align):
    x, grid = noise(2, 3, 5, 7), 2 * noise(2, 4, 6, 2, seed=1)
    actual = call(
        "resample",
        x=x,
        coordinates=grid,
        sampling_mode=mode,
        padding_mode=ours,
        padding_value=0.0,
        coordinates_mode="normalized_minus_one_to_one",
        align_corners=align,
    )
    assert_close(actual, F.grid_sample(x, grid, mode, theirs, align), atol=1e-4, rtol=0)


@pytest.mark.parametrize("matrices", [1, 2])
def test_affine_matches_affine_grid(matrices):
    x, matrix = noise(2, 3, 5, 7), noise(matrices, 6, seed=1)
    grid = F.affine_grid(matrix.reshape(-1, 2, 3).expand(2, 2, 3), [2, 3, 4, 6], True)
    actual = call(
        "affine",
        x=x,
        transform_matrix=matrix,
        output_height=4,
        output_width=6,
        sampling_mode="bilinear",
        padding_mode="constant",
        padding_value=0.0,
        coordinates_mode="normalized_minus_one_to_one",
        align_corners=True,
    )
    assert_close(actual, F.grid_sample(x, grid, align_corners=True), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("mode", "box"),
    [
        ("CORNERS_HEIGHT_FIRST", [1, 2, 5, 8]),
        ("CORNERS_WIDTH_FIRST", [2, 1, 8, 5]),
        ("CENTER_SIZE_HEIGHT_FIRST", [3, 5, 4, 6]),
        ("CENTER_SIZE_WIDTH_FIRST", [5, 3, 6, 4]),
    ],
)
@pytest.mark.parametrize("sampling_mode", ["STRICT_ALIGN_CORNERS", "UNALIGN_CORNERS"])
def test_crop_resize_is_a_crop_then_a_resize(mode, box, sampling_mode):
    x, boxes = noise(2, 3, 8, 10), torch.tensor([box], dtype=torch.float32)
    align = sampling_mode == "STRICT_ALIGN_CORNERS"
    expected = F.interpolate(x[:, :, 1:6, 2:9], (7, 4), mode="bilinear", align_corners=align)
    shared = {"x": x, "target_height": 7, "target_width": 4}
    shared |= {"box_coordinate_mode": mode, "sampling_mode": sampling_mode}
    assert_close(call("crop_resize", roi=boxes.reshape(1, 1, 4, 1, 1), **shared), expected[None])
    second = torch.tensor([1])
    assert_close(call("crop_resize", boxes=boxes, box_indices=second, **shared), expected[1:])


# Box 1 covers most of box 0, and is of another class. Box 2 stands alone.
BOXES = np.array([[[5, 5, 4, 4], [5.5, 5, 4, 4], [20, 20, 2, 2]]], np.float32)
SCORES = np.array([[[0.8, 0.1], [0.2, 0.9], [0.3, 0.0]]], np.float32)


@pytest.mark.parametrize(("per_class", "kept"), [(False, [1, 2, -1, -1]), (True, [1, 0, 2, -1])])
def test_suppression_in_the_layouts_of_both_versions(per_class, kept):
    shared = {"iou_threshold": 0.5, "max_boxes": 4, "per_class_suppression": per_class}
    found = (np.array(kept) >= 0)[:, None]
    boxes, scores, indices, count = predict(
        lambda mb, **x: mb.non_maximum_suppression(**x, score_threshold=0.1, **shared),
        opset=15,
        boxes=BOXES,
        scores=SCORES,
    )
    assert (indices.tolist(), count.tolist()) == ([kept], [found.sum()])
    np.testing.assert_array_equal(boxes, BOXES[:, kept] * found)
    np.testing.assert_array_equal(scores, SCORES[:, kept] * found)

    later = predict(
        lambda mb, **x: mb.non_maximum_suppression(**x, **shared),
        opset=17,
        boxes=BOXES.swapaxes(1, 2),
        scores=SCORES.swapaxes(1, 2),
    )
    expected = boxes.swapaxes(1, 2), scores.swapaxes(1, 2), indices
    for actual, wanted in zip(later, expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


@pytest.mark.parametrize(("threshold", "kept"), [(0.5, [1, 0, -1]), (2.0, [1, -1, -1])])
def test_suppression_drops_low_scores_but_never_the_best_box(threshold, kept):
    inputs = {"boxes": torch.from_numpy(BOXES), "scores": torch.from_numpy(SCORES), "max_boxes": 3}
    results = call(
        "non_maximum_suppression", 15, iou_threshold=0.9, score_threshold=threshold, **inputs
    )
    assert results[2].tolist() == [kept]


def test_classify_names_the_best_class():
    scores = torch.tensor([[0.25, 0.75]])
    result = call("classify", probabilities=scores, classes=["cat", "dog"])
    assert result == ("dog", {"cat": 0.25, "dog": 0.75})
    with pytest.raises(ValueError, match="2 scores for 3 classes"):
        call("classify", probabilities=scores, classes=[1, 2, 3])
