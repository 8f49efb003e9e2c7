"""The filter against kornia and OpenCV, on a photograph."""

import pytest
import torch

from examples import datasets
from regdeep_native import ops

from ..helpers import close

kornia = pytest.importorskip("kornia", exc_type=ImportError)  # Wine 8 cannot load it
cv2 = pytest.importorskip("cv2")


@pytest.fixture(scope="module")
def photo():
    return datasets.photographs()[:, :, 200:247, 300:353]


@pytest.mark.parametrize("distance", ["l1", "l2"])
@pytest.mark.parametrize("border", ["reflect", "replicate", "circular", "constant"])
def test_kornia(photo, distance, border):
    theirs = kornia.filters.bilateral_blur(photo, (5, 9), 0.1, (2.0, 3.0), border, distance)
    close(
        ops.bilateral_filter(photo, (2, 4), 0.1, (2.0, 3.0), distance=distance, border=border),
        theirs,
        1e-5,
    )


def test_kornia_joint(photo):
    theirs = kornia.filters.joint_bilateral_blur(photo, photo.flip(0), 9, 0.1, (3.0, 3.0))
    close(ops.bilateral_filter(photo, guide=photo.flip(0), distance="l1"), theirs, 1e-5)


@pytest.mark.parametrize("channels", [1, 3])
def test_opencv(photo, channels):
    x = photo[0, :channels]
    theirs = cv2.bilateralFilter(x.permute(1, 2, 0).contiguous().numpy(), 9, 0.1, 3.0)
    theirs = torch.from_numpy(theirs).view(*x.shape[1:], channels).permute(2, 0, 1)
    close(ops.bilateral_filter(x, window="disc", distance="l1"), theirs, 1e-5)


@pytest.mark.parametrize(
    ("d", "theirs", "radius", "ours"),
    [
        (1, "REFLECT_101", 1, "reflect"),
        (0, "REPLICATE", 3, "replicate"),
        (5, "WRAP", 2, "circular"),
        (4, "CONSTANT", 2, "constant"),
    ],
)
def test_opencvs_sizes_and_borders(photo, d, theirs, radius, ours):
    border = getattr(cv2, f"BORDER_{theirs}")
    expected = cv2.bilateralFilter(photo[0, 0].contiguous().numpy(), d, 0.1, 2.2, borderType=border)
    result = ops.bilateral_filter(photo[0, :1], radius, 0.1, 2.2, window="disc", border=ours)
    close(result[0], torch.from_numpy(expected), 1e-5)


def test_uint8_takes_a_sigma_that_is_255_times_smaller(photo):
    x = (255 * photo).round().byte()
    ours = ops.bilateral_filter(x, distance="l1")
    close(ours, kornia.filters.bilateral_blur(x, 9, 25.5, (3.0, 3.0)), 0.501)
