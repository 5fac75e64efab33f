"""Defines every setting of a run. The defaults are CadNet's published network and schedule."""

import math
import re
from dataclasses import asdict, dataclass, field
from types import SimpleNamespace
from typing import Any, Literal

from reid_dist.errors import UserError

Precision = Literal["auto", "fp32", "bf16", "fp16"]


def parse_gpu_index(device: str) -> int | None:
    """Return the GPU index in a `device` setting such as "cuda:1", or None if it has no index."""
    if not (match := re.fullmatch(r"auto|cpu|cuda(?::([0-9]{1,3}))?", device)):
        raise UserError(f"device must be auto, cpu, cuda or one GPU such as cuda:1, not '{device}'.")
    return int(match[1]) if match[1] else None


def _check_range(section: str, config: Any, low: float, high: float, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        for number in value if isinstance(value, tuple) else [value]:
            if number not in (None, "auto") and not (low <= number <= high and math.isfinite(number)):
                allowed = f"a number of at least {low}" if high == math.inf else f"between {low} and {high}"
                raise UserError(f"{section}{name} must be {allowed}, not {number}.")


@dataclass(frozen=True)
class DataConfig:
    """Configures the dataset and the data loader."""

    root: str | None = None
    """Locates the dataset: a directory or a CSV manifest."""
    extra: tuple[str, ...] = ()
    """Lists additional datasets whose training images are added."""
    size: tuple[int, int] = (256, 128)
    """Sets the height and width that images are resized to."""
    loader: Literal["auto", "dali", "torch"] = "auto"
    """Selects the data loader; auto is DALI on a GPU, if it is installed."""
    cache_gb: float = 4.0
    """Limits, in GB, the decoded training images cached on each device and the preloaded test images."""
    cache_dir: str | None = None
    """Names a directory for a decoded image cache that is shared between runs."""
    test: bool = True
    """Evaluates the model on the test set after training."""
    test_share: float = 0.2
    """Sets the fraction of identities held out for testing if there is no test split; 0 trains on every split."""
    split_seed: Literal["auto"] | int = "auto"
    """Seeds the test and validation split; auto is 0, or the value of the resumed or fine-tuned run."""
    validation: float = 0.0
    """Sets the fraction of training identities held out as a validation set."""
    labels: Literal["given", "clustered"] = "given"
    """Trains on the identities of data.root (given), or ignores them and trains on clusters of its images."""
    cluster_every: float = 1.0
    """Sets the length of a round, after which the images are clustered again, in epochs."""

    def __post_init__(self) -> None:
        _check_range("data.", self, 16, 2048, "size")
        _check_range("data.", self, 0, math.inf, "cache_gb")
        _check_range("data.", self, 0, 0.9, "validation", "test_share")
        _check_range("data.", self, 0, 2**32 - 1, "split_seed")
        _check_range("data.", self, 0.001, math.inf, "cluster_every")


@dataclass(frozen=True)
class AugmentConfig:
    """Configures data augmentation; a value of 0 disables that transform."""

    brightness: float = 0.4
    """Sets the color jitter range b: brightness is multiplied by a factor between 1 - b and 1 + b."""
    contrast: float = 0.4
    """Sets the color jitter range c: contrast is multiplied by a factor between 1 - c and 1 + c."""
    saturation: float = 0.4
    """Sets the color jitter range s: saturation is multiplied by a factor between 1 - s and 1 + s."""
    lighting: float = 0.1
    """Sets the standard deviation of AlexNet's lighting noise."""
    flip: float = 0.5
    """Sets the probability of a horizontal flip."""
    pad: int = 0
    """Pads images with this many black pixels before a random crop."""
    erase: float = 0.5
    """Sets the probability of random erasing."""
    extra: str | None = None
    """Names a custom augmentation, as module:function, that runs after the built-in ones."""

    def __post_init__(self) -> None:
        _check_range("augment.", self, 0, 1, "brightness", "contrast", "saturation", "lighting", "flip", "erase")
        _check_range("augment.", self, 0, math.inf, "pad")


@dataclass(frozen=True)
class Architecture:
    """Stores the settings needed to rebuild a network from its weights. `ModelConfig` documents the fields."""

    backbone: str
    gabor: str
    gabor_part: str
    channel_attention: str
    branches: tuple[str, ...]
    reduction: int
    channel_reduction: int
    width: int | None
    pooling: str = "max"
    last_stride: int = 1
    stem_pool: str = "padded"
    neck: str = "bn"
    non_local: bool = False


DEFAULT_BACKBONE = "resnet50.tv_in1k"
_HEAD_FIELDS = ("pooling", "width", "neck", "last_stride", "stem_pool", "non_local")
_COMPONENT_FIELDS = ("name", "gabor", "gabor_part", "channel_attention", "branches", "reduction", "channel_reduction")
# Maps each value of `model.inherit` to the `ModelConfig` fields that are copied from the pretrained model.
INHERITED_FIELDS = {"none": (), "head": _HEAD_FIELDS, "all": _HEAD_FIELDS + _COMPONENT_FIELDS}
_PRESETS = {  # gabor, channel_attention, branches
    "cadnet": ("none", "stage", "both"),
    "gabor_resnet": ("stem", "none", "residual"),
    "resnet": ("none", "none", "residual"),
    "baseline": ("none", "none", "residual"),
}


@dataclass(frozen=True)
class ModelConfig:
    """Configures the network."""

    name: Literal["cadnet", "gabor_resnet", "resnet", "baseline"] = "cadnet"
    """Selects the architecture, which sets the defaults of gabor, channel_attention and branches."""
    backbone: str = DEFAULT_BACKBONE
    """Names a timm, OSNet or IBN model, hf-hub:owner/name or a custom module:function; auto follows pretrained."""
    pretrained: bool | str = True
    """Initializes from the backbone's ImageNet weights (true), randomly (false), or from a weights file or run."""
    inherit: Literal["auto", "none", "head", "all"] = "auto"
    """Copies the head or all of the architecture from a pretrained re-ID model; auto keeps a third party's head."""
    gabor: Literal["auto", "none", "stem", "stage1"] = "auto"
    """Selects the early layers that use Gabor convolutions; stage1 includes the stem."""
    gabor_part: Literal["real", "imaginary"] = "real"
    """Selects the cosine (real) or sine (imaginary) part of the Gabor kernels."""
    channel_attention: Literal["auto", "none", "stage", "block"] = "auto"
    """Applies channel attention after every stage (CadNet) or in every residual block (SCAN)."""
    branches: Literal["auto", "both", "residual", "attentive"] = "auto"
    """Selects the branches after stage 3; the attentive branch starts with self attention."""
    classifiers: int = 4
    """Sets the number of identity classifiers, which the branches share."""
    reduction: int = 16
    """Sets the reduction ratio r of self attention."""
    channel_reduction: int = 16
    """Sets the reduction ratio of channel attention."""
    pooling: Literal["max", "gem", "learned_gem", "avg", "token"] = "max"
    """Selects global pooling: maximum, generalized mean (GeM) with p = 3 or a learned p, average, or a class token."""
    last_stride: int = 1
    """Sets the stride of a ResNet's last stage: 1, or 2 as for ImageNet. Other backbones ignore it."""
    stem_pool: Literal["auto", "padded", "ceil"] = "auto"
    """Selects a ResNet's max pooling: padded (torchvision) or ceil (fast-reid); auto is ceil for fast-reid weights."""
    non_local: bool = False
    """Adds fast-reid's non-local blocks to stages 2 and 3 of a ResNet. Other backbones ignore it."""
    neck: Literal["bn", "bn_relu", "none"] = "bn"
    """Selects the last layers of the embedding head: BatchNorm (BNNeck), BatchNorm and ReLU (torchreid), or none."""
    width: int | None = 1024
    """Sets the embedding dimension per branch; null omits the reduction layer and uses the backbone's channels."""
    dropout: float = 0.5
    """Sets the dropout probability before the classifiers."""

    def __post_init__(self) -> None:
        _check_range("model.", self, 1, 64, "classifiers")
        _check_range("model.", self, 1, 16384, "reduction", "channel_reduction", "width")
        _check_range("model.", self, 1, 2, "last_stride")
        _check_range("model.", self, 0, 0.99, "dropout")
        if self.pretrained == "":
            raise UserError("model.pretrained is empty: set it to true, false or a weights file.")

    @property
    def architecture(self) -> Architecture:
        """Return the `Architecture` of these settings, with every `auto` value resolved."""
        configured = (self.gabor, self.channel_attention, self.branches)
        gabor, attention, branches = (
            preset if value == "auto" else value for value, preset in zip(configured, _PRESETS[self.name], strict=True)
        )
        return Architecture(
            backbone=DEFAULT_BACKBONE if self.backbone == "auto" else self.backbone,
            gabor=gabor,
            gabor_part=self.gabor_part,
            channel_attention=attention,
            branches=("residual", "attentive") if branches == "both" else (branches,),
            reduction=self.reduction,
            channel_reduction=self.channel_reduction,
            width=self.width,
            pooling=self.pooling,
            last_stride=self.last_stride,
            stem_pool="padded" if self.stem_pool == "auto" else self.stem_pool,
            neck=self.neck,
            non_local=self.non_local,
        )


def get_model_settings(architecture: Architecture) -> dict[str, Any]:
    """Return the `ModelConfig` fields that reproduce `architecture`."""
    branches = "both" if len(architecture.branches) > 1 else architecture.branches[0]
    names = {preset: name for name, preset in _PRESETS.items()}
    name = names.get((architecture.gabor, architecture.channel_attention, branches), "cadnet")
    return asdict(architecture) | {"name": name, "branches": branches}


@dataclass(frozen=True)
class LossConfig:
    """Configures the loss terms."""

    triplet_weight: float = 1.0
    """Weights the batch-hard triplet loss; 0 disables it."""
    triplet_margin: float = 0.3
    """Sets the margin of the batch-hard triplet loss."""
    cosine_scale: float = 0.0
    """Sets the CosFace scale, which multiplies the classifiers' cosine logits; 0 uses linear classifiers."""
    cosine_margin: float = 0.35
    """Sets the CosFace margin, which is subtracted from the cosine of the target identity."""
    cluster_scale: float = 20.0
    """Multiplies the cosine logits of cluster centroids, which replace the classifiers if data.labels is clustered."""
    gabor_weight: float = 0.1
    """Weights the penalty on Gabor parameters outside their ranges."""
    extra: dict[str, float] = field(default_factory=dict)
    """Maps extra losses (soft_triplet, circle or a custom module:function) to weights. Also set as loss.extra.NAME."""

    def __post_init__(self) -> None:
        _check_range("loss.extra.", SimpleNamespace(**self.extra), 0, math.inf, *self.extra)
        _check_range("loss.", self, 0, math.inf, "triplet_weight", "triplet_margin", "cosine_scale", "gabor_weight")
        _check_range("loss.", self, 0, 1, "cosine_margin")
        _check_range("loss.", self, 1, 1000, "cluster_scale")


@dataclass(frozen=True)
class TrainConfig:
    """Configures optimization, logging and checkpointing."""

    epochs: int = 140
    """Sets the schedule length in epochs. An epoch samples as many images as the training set contains."""
    max_steps: int | None = None
    """Stops, saves and evaluates at this step, without changing the schedule."""
    batch_size: int = 64
    """Sets the global batch size: images per step, summed over all GPUs."""
    images_per_identity: int = 4
    """Sets the number of images per identity in a batch: K in P x K sampling."""
    norm_batch: int | None = None
    """Sets how many images share BatchNorm statistics; null is the global batch (SyncBN on several GPUs)."""
    optimizer: Literal["adam", "adamw", "sgd"] = "adam"
    """Selects the optimizer; sgd uses a momentum of 0.9."""
    lr: float = 3e-4
    """Sets the peak learning rate."""
    backbone_lr_scale: float = 1.0
    """Multiplies the learning rate of the backbone."""
    freeze_epochs: float = 0.0
    """Freezes the backbone's weights for this many epochs."""
    weight_decay: float = 5e-4
    """Sets the L2 penalty or, with adamw, the decoupled weight decay."""
    warmup_epochs: float = 10.0
    """Sets the number of epochs of linear learning rate warm-up."""
    schedule: Literal["step", "cosine"] = "step"
    """Divides the learning rate by 10 after each of drop_epochs (step), or anneals it to 0 (cosine)."""
    drop_epochs: tuple[float, ...] = (80.0,)
    """Lists the epochs after which the step schedule divides the learning rate by 10."""
    precision: Precision = "auto"
    """Selects mixed precision (bf16, fp16) or fp32; auto is the fastest on the device."""
    compile: Literal["auto"] | bool = "auto"
    """Enables torch.compile; auto enables it for long runs on a GPU."""
    cuda_graph: Literal["auto"] | bool = "auto"
    """Replays each training step as one CUDA graph; auto enables it for 50 steps or more on a GPU."""
    log_every: int = 50
    """Sets the number of steps between records in metrics.jsonl."""
    checkpoint_every: int | None = None
    """Sets the number of steps between checkpoints; null saves every three minutes."""
    eval_every: int | None = None
    """Sets the validation interval in epochs; null is 1 if data.validation is set, and 0 validates only at the end."""
    mlflow: bool = False
    """Logs the settings, metrics and scores to MLflow."""
    wandb: bool = False
    """Logs the settings, metrics and scores to Weights & Biases."""
    profile: bool = False
    """Writes trace.json, a profiler trace of five steps on rank 0."""
    timeout: float = 600.0
    """Sets the timeout, in seconds, after which a rank that is waiting for other ranks aborts the job."""

    def __post_init__(self) -> None:
        _check_range("train.", self, 1, math.inf, "epochs", "max_steps", "log_every", "checkpoint_every", "timeout")
        _check_range("train.", self, 2, math.inf, "batch_size", "images_per_identity", "norm_batch")
        _check_range("train.", self, 0, math.inf, "lr", "weight_decay", "warmup_epochs", "drop_epochs", "eval_every")
        _check_range("train.", self, 0, math.inf, "backbone_lr_scale", "freeze_epochs")
        if self.lr == 0:
            raise UserError("train.lr must be above 0.")
        if self.norm_batch and self.batch_size % self.norm_batch:
            raise UserError(f"train.norm_batch ({self.norm_batch}) must divide train.batch_size ({self.batch_size}).")

    @property
    def identities_per_batch(self) -> int:
        """Return P in P x K sampling."""
        return self.batch_size // self.images_per_identity


@dataclass(frozen=True)
class DeepSpeedConfig:
    """Configures the DeepSpeed engine."""

    zero_stage: int = 2
    """Selects what ZeRO shards: nothing (0), optimizer state (1), also gradients (2), or also weights (3)."""

    def __post_init__(self) -> None:
        _check_range("deepspeed.", self, 0, 3, "zero_stage")


@dataclass(frozen=True)
class Recipe:
    """Stores all settings of a training run."""

    task: Literal["reid", "classification"] = "reid"
    """Selects person re-ID, which is tested on unseen identities, or image classification."""
    seed: int = 0
    """Seeds weight initialization, batch sampling and augmentation."""
    out: str | None = None
    """Names the run directory, which is required. Training into an existing run directory resumes that run."""
    device: str = "auto"
    """Selects the device: auto (a GPU if available), cpu, cuda, or one GPU such as cuda:1."""
    engine: Literal["ddp", "deepspeed"] = "ddp"
    """Selects the distributed training engine: PyTorch DDP or DeepSpeed ZeRO."""
    report: Literal["full", "no_people", "none"] = "full"
    """Writes report.html after training with dataset images (full), without them (no_people), or not at all (none)."""
    data: DataConfig = field(default_factory=DataConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    deepspeed: DeepSpeedConfig = field(default_factory=DeepSpeedConfig)

    def __post_init__(self) -> None:
        _check_range("", self, 0, 2**32 - 1, "seed")
        parse_gpu_index(self.device)
        train = self.train
        if self.task == "reid" and (train.batch_size % train.images_per_identity or train.identities_per_batch < 2):
            raise UserError(
                f"train.batch_size ({train.batch_size}) must be a multiple of train.images_per_identity "
                f"({train.images_per_identity}) and contain at least 2 identities."
            )
        if self.task == "classification" and self.loss.cosine_scale:
            raise UserError(f"loss.cosine_scale ({self.loss.cosine_scale}) requires task reid, not classification.")
        if self.task == "classification" and self.is_clustered:
            raise UserError("data.labels=clustered requires task reid, not classification.")
        if train.eval_every and not self.data.validation:
            raise UserError(f"train.eval_every ({train.eval_every}) requires data.validation above 0.")
        if self.augment.pad >= min(self.data.size):
            raise UserError(f"augment.pad ({self.augment.pad}) must be smaller than data.size {list(self.data.size)}.")

    @property
    def is_clustered(self) -> bool:
        """Return whether the run trains on pseudo-labels."""
        return self.data.labels == "clustered"

    @property
    def epochs_between_validations(self) -> int:
        """Return the validation interval in epochs, or 0 if validation does not run during training."""
        return int(self.data.validation > 0) if self.train.eval_every is None else self.train.eval_every


# These keys affect the placement, speed or logging of a run, but not its results. They may change on resume.
OPERATIONAL_KEYS = frozenset(
    {"out", "device", "engine", "report", "deepspeed.zero_stage"}
    | {"data.root", "data.extra"}  # the images are compared by content instead
    | {"data.loader", "data.cache_dir", "data.cache_gb"}
    | {"train.max_steps", "train.compile", "train.cuda_graph", "train.timeout"}
    | {"train.log_every", "train.checkpoint_every", "train.eval_every", "train.mlflow", "train.wandb", "train.profile"}
)
