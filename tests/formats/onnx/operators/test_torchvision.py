"""torchvision's operators and models. They are skipped without it: `make vision` installs it and runs them."""

import pytest
import torch
from torch import Tensor, nn

from tests.processes import Command
from tests.support import assert_close, input_options, load, rand, run_job, save

torchvision = pytest.importorskip("torchvision")
ops = torchvision.ops


def boxes(count, seed):
    corners = rand(count, 2, seed=seed).abs() * 4
    return torch.cat([corners, corners + 1 + rand(count, 2, seed=seed + 1).abs() * 4], 1)


class Suppress(nn.Module):
    def forward(self, boxes: Tensor):
        return ops.nms(boxes, boxes.sum(1).sin(), 0.3)


class Regions(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.pool = pool
        self.register_buffer("image", rand(1, 3, 12, 10))

    def forward(self, boxes: Tensor):
        return self.pool(self.image, [boxes])


@pytest.mark.parametrize("job", ["onnx", "freeze", "convert"])
@pytest.mark.parametrize(
    "model",
    [
        Suppress(),
        Regions(ops.RoIAlign((3, 2), 0.8, 2)),
        Regions(ops.RoIAlign((2, 2), 1.0, -1, aligned=True)),
        Regions(ops.RoIPool((3, 2), 0.8)),
    ],
    ids=["nms", "roi_align", "aligned", "roi_pool"],
)
def test_operators_on_a_free_number_of_boxes(model, job):
    run_job(job, model.eval(), "script", boxes(6, 1), free={0: "boxes"}, unseen=[(boxes(20, 3),), (boxes(1, 5),)])


def test_no_probe_samples_a_region_that_would_fill_the_memory():
    model = Regions(ops.RoIAlign((2, 2), 1.0, -1)).eval()

    report = run_job("freeze", model, "script", boxes(6, 1))

    assert report.verification.probes["large"] == 1  # boxes times 100, and not times 10,000


class NumberedRegions(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.pool = pool

    def forward(self, images: Tensor, regions: Tensor):
        return self.pool(images, regions)


@pytest.mark.parametrize(
    "pool",
    [ops.RoIAlign(2, 1.0, 2), ops.RoIPool(2, 1.0), ops.PSRoIAlign(2, 1.0, 2), ops.PSRoIPool(2, 1.0)],
    ids=lambda pool: type(pool).__name__,
)
def test_no_probe_names_an_image_that_is_not_there(pool):
    regions = torch.cat([torch.tensor([[0.0], [1.0], [1.0]]), boxes(3, 1)], 1)

    report = run_job("freeze", NumberedRegions(pool).eval(), "trace", rand(2, 4, 12, 10), regions)

    assert report.verification.status == "passed"
    assert "large" not in report.verification.probes


def test_boxes_that_end_before_they_start_suppress_nothing():
    some_inverted = rand(40, 4, seed=3)

    run_job("onnx", Suppress().eval(), "script", boxes(6, 1), free={0: "boxes"}, unseen=[(some_inverted,)])


class Deformed(nn.Module):
    def __init__(self):
        super().__init__()
        self.shifts, self.conv = nn.Conv2d(4, 54, 3, 2, 1), ops.DeformConv2d(4, 6, 3, 2, 1, groups=2)

    def forward(self, x: Tensor):
        shifts = self.shifts(x)
        return self.conv(x, shifts[:, :36] * 3, shifts[:, 36:].sigmoid())


@pytest.mark.parametrize("kind", ["script", "export"])
def test_a_deformable_convolution(kind):
    run_job("onnx", Deformed().eval(), kind, rand(2, 4, 8, 7), free={2: "height"}, unseen=[(rand(2, 4, 13, 7),)])


def test_shifted_windows_at_other_sizes():
    model = torchvision.models.SwinTransformer([4, 4], 8, [2, 2], [2, 2], [4, 4], num_classes=3).eval()
    free, unseen = {2: "height", 3: "width"}, [(rand(1, 3, 96, 72),), (rand(1, 3, 70, 130),)]

    run_job("onnx", model, "trace", rand(1, 3, 64, 64), free=free, unseen=unseen)


def test_a_process_that_has_not_imported_it_does_so_itself():
    model, example = Suppress().eval(), boxes(6, 1)
    save(model, "script", [example])
    [inputs] = input_options(model, [[example]])["input_files"]

    code, printed = Command("export-onnx", "model.pt", "--input-file", inputs).wait()

    assert code == 0, printed
    assert_close(load("model.onnx")(example), model(example))


def test_an_overlap_of_just_the_threshold_is_judged_as_in_torchvision():
    class SuppressAtThreeFifths(nn.Module):
        def forward(self, boxes: Tensor):
            return ops.nms(boxes, boxes.sum(1), 0.6)

    run_job("onnx", SuppressAtThreeFifths(), "script", torch.tensor([[0.0, 0, 5, 1], [0, 0, 3, 1]]))
