"""Trains reid-dist's model and losses in the kind of loop that fast-reid and torchreid use.

Eager, NCHW, default Adam, a torchvision and Pillow DataLoader, and the loss read at every step. On a GPU it uses fp16
autocast with a gradient scaler and cuDNN's tuning; on a CPU, fp32.
"""

import os
import tempfile
from itertools import chain, repeat
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from benchmarks.harness import get_device, measure_call_rate
from reid_dist.config.recipes import apply_overrides
from reid_dist.config.schema import Recipe
from reid_dist.data.pipeline.augmentation import EIGENVALUES, EIGENVECTORS
from reid_dist.data.pipeline.step_sampler import StepSampler
from reid_dist.distributed.context import DistributedContext
from reid_dist.distributed.hardware import DTYPES
from reid_dist.training.model_with_loss import ModelWithLoss
from reid_dist.training.training_data import load_training_data

# The layers of torchreid's resnet50_fc512: stride 1 in the last stage, then 512 features and one classifier.
TORCHREID_SETTINGS = {"model.name": "resnet", "model.width": 512, "model.classifiers": 1}
MIN_STEPS = 10
_WORKERS = min(12, len(os.sched_getaffinity(0)))


class _BaselineDataset(Dataset[tuple[Tensor, int]]):
    def __init__(self, sampler: StepSampler) -> None:
        self.paths, self.labels, augment = sampler.images.paths, sampler.labels, sampler.recipe.augment
        self.components = torch.tensor(EIGENVECTORS * EIGENVALUES * augment.lighting).float()
        self.pil_transforms = transforms.Compose(
            [
                transforms.Resize(sampler.recipe.data.size),
                transforms.ColorJitter(augment.brightness, augment.contrast, augment.saturation),
                transforms.RandomHorizontalFlip(augment.flip),
                transforms.ToTensor(),
            ]
        )
        normalize = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
        self.tensor_transforms = transforms.Compose([normalize, transforms.RandomErasing(augment.erase, (0.02, 0.4))])

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        x = self.pil_transforms(Image.open(self.paths[index]).convert("RGB"))
        return self.tensor_transforms(x + (self.components @ torch.randn(3))[:, None, None]), self.labels[index]


def create_baseline_loader(sampler: StepSampler) -> DataLoader[tuple[Tensor, int]]:
    """Return a DataLoader of P x K batches that is never exhausted."""
    order = (sampler.sample_batch(step, slice(None)).indices.tolist() for step in range(1, 10**9))
    return DataLoader(
        _BaselineDataset(sampler),
        batch_sampler=order,
        num_workers=_WORKERS,
        pin_memory=get_device().type == "cuda",
        multiprocessing_context="fork",
    )


def measure_baseline_speed(recipe: Recipe, seconds: float, compiled: bool, precision: str | None = None) -> float:
    """Return training images per second. `compiled` adds torch.compile and channels_last."""
    precision = precision or ("fp16" if get_device().type == "cuda" else "fp32")
    sampler = load_training_data(
        recipe := apply_overrides(recipe, {"train.precision": precision}), DistributedContext(get_device())
    ).sampler
    loader = iter(create_baseline_loader(sampler))
    torch.backends.cudnn.benchmark = True
    layout = torch.channels_last if compiled else torch.contiguous_format
    model = ModelWithLoss(recipe, len(sampler.identities), DistributedContext(get_device()), recipe.model.pretrained)
    model.to(get_device(), memory_format=layout)  # type: ignore[call-overload]
    optimizer = torch.optim.Adam(model.parameters(), recipe.train.lr, weight_decay=recipe.train.weight_decay)
    scaler = torch.amp.GradScaler(enabled=precision == "fp16")

    def compute_loss(images: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(get_device().type, DTYPES[precision], enabled=precision != "fp32"):
            features = model.network.forward_branches(model.network.forward_trunk(images))
        return model.compute_loss(features, labels, torch.rand_like(features) >= recipe.model.dropout)[0]

    forward = torch.compile(compute_loss) if compiled else compute_loss

    def run_step() -> float:
        images, labels = (tensor.to(get_device(), non_blocking=True) for tensor in next(loader))
        loss = forward(images.contiguous(memory_format=layout), labels)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.item()

    return measure_call_rate(run_step, seconds, min_calls=MIN_STEPS) * recipe.train.batch_size


def measure_torchreid_speed(market1501: Path, seconds: float) -> float:
    """Return the images per second of torchreid's engine on resnet50_fc512, which validates the baseline."""
    import torchreid

    on_gpu = get_device().type == "cuda"
    torch.backends.cudnn.benchmark = True
    with tempfile.TemporaryDirectory() as root:
        Path(root, "market1501").mkdir()
        Path(root, "market1501", "Market-1501-v15.09.15").symlink_to(market1501.absolute())
        data = torchreid.data.ImageDataManager(
            root,
            "market1501",
            batch_size_train=64,
            train_sampler="RandomIdentitySampler",
            transforms=["random_flip", "color_jitter", "random_erase"],
            workers=_WORKERS,
            use_gpu=on_gpu,
        )
        data.train_loader.multiprocessing_context = "fork"
        model = torchreid.models.build_model("resnet50_fc512", data.num_train_pids, "triplet", pretrained=False)
        optimizer = torchreid.optim.build_optimizer(model.to(get_device()))
        engine = torchreid.engine.ImageTripletEngine(data, model.train(), optimizer, use_gpu=on_gpu)
        batch_iterator = chain.from_iterable(repeat(data.train_loader))
        return 64 * measure_call_rate(
            lambda: engine.forward_backward(next(batch_iterator)), seconds, min_calls=MIN_STEPS
        )
