"""Refine a coarse segmentation, and upsample a depth map with holes, by a photograph's edges.

The photograph and its true disparities are scikit-image's motorcycle, from the Middlebury 2014
stereo benchmark of Scharstein et al. The settings were chosen on its left third, and the errors are
measured on the rest, where the disparity is known.
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from skimage.data import stereo_motorcycle
from torch import Tensor
from torch.nn import functional as F

from regdeep_native import crf, ops

STRIDE, FACTOR = 32, 8
SCORED = torch.arange(736) >= 256
Panels = dict[str, Tensor]


def in_front(disparity: Tensor) -> Tensor:
    """What stands out from the back wall and from the floor, which is a plane."""
    height, width = disparity.shape
    places = F.pad(torch.cartesian_prod(torch.arange(height), torch.arange(width)), (0, 1), value=1)
    low = disparity.isfinite().flatten() & (places[:, 0] > 0.92 * height)
    plane = torch.linalg.lstsq(places[low].float(), disparity.flatten()[low]).solution
    return (disparity > 33) & (disparity > (places.float() @ plane).view(height, width) + 3)


def segmentation(image: Tensor, disparity: Tensor, known: Tensor) -> Panels:
    truth = in_front(disparity) & known
    # What a network of this stride could give at best: the share of each cell that is in front.
    counts = F.avg_pool2d(torch.stack([truth, known]).float(), STRIDE)
    share = F.interpolate((counts[:1] / counts[1:])[None], truth.shape, mode="bilinear")[0]
    logits = torch.cat([1 - share, share]).clamp(min=0.02).log()
    refined = crf.DenseCRF(sigma_space=16.0, weight=3.0)(logits.to(image.device), image).cpu()
    panels = {}
    for title, scores in [(f"Stride {STRIDE}", logits), ("DenseCRF", refined)]:
        front = scores.argmax(0) == 1
        wrong = (front != truth)[known & SCORED].float().mean()
        panels[f"{title}: {wrong:.1%} wrong"] = image.cpu() / 255 * (0.2 + 0.8 * front)
    return panels


def depth(image: Tensor, disparity: Tensor, known: Tensor) -> Panels:
    coarse = disparity[None, FACTOR // 2 :: FACTOR, FACTOR // 2 :: FACTOR]
    measured = coarse.isfinite()
    sums = torch.cat([coarse.where(measured, 0), measured])[None]
    sums = F.interpolate(sums, disparity.shape, mode="bilinear")[0]
    joint = ops.joint_upsample(coarse.to(image.device), image, mask=measured.to(image.device))
    panels = {
        f"Measured: {1 - measured.float().mean():.0%} holes": coarse.where(measured, torch.nan)
    }
    results = {"Bilinear": sums[:1] / sums[1:], "joint_upsample": joint.cpu()}
    known = known & SCORED & torch.cat(list(results.values())).isfinite().all(0)
    for title, fine in results.items():
        error = (fine[0] - disparity)[known].abs().mean()
        panels[f"{title}: off by {error:.2f}"] = fine
    return panels


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.refine", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/refine.jpg"), help="the picture")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args(argv)
    left, _, truth = stereo_motorcycle()
    image = torch.from_numpy(left[:480, :736]).permute(2, 0, 1).to(args.device)
    disparity = torch.from_numpy(truth[:480, :736])
    panels = {"Photograph": image.cpu() / 255}
    for job in (segmentation, depth):
        panels |= job(image, disparity, disparity.isfinite())

    figure = Figure(figsize=(11, 5.4), layout="constrained")
    for axes, (title, panel) in zip(figure.subplots(2, 3).flat, panels.items(), strict=True):
        axes.imshow(panel.permute(1, 2, 0), vmin=7, vmax=60, interpolation="nearest")
        axes.set(title=title, xticks=[], yticks=[])
        print(title)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out)


if __name__ == "__main__":
    main()
