"""Combines the network, the classifiers and the losses into one module that maps a batch to the loss."""

import copy

import torch
from torch import Tensor, nn

from reid_dist.config.schema import Recipe
from reid_dist.distributed import hardware
from reid_dist.distributed.batch_norm import convert_sync_batchnorm
from reid_dist.distributed.context import DistributedContext, gather_batch
from reid_dist.errors import UserError
from reid_dist.losses import LossFn, compute_cosface_logits, compute_identity_loss, compute_triplet_loss, get_extra_loss
from reid_dist.models.gabor import list_gabor_layers
from reid_dist.models.heads import CosineClassifierHead, LinearClassifierHead
from reid_dist.models.network import get_feature_width
from reid_dist.models.pretrained import Pretrained, create_network
from reid_dist.models.probing import count_autograd_consumers
from reid_dist.training.centroid_memory import CentroidMemory


def get_loss_names(recipe: Recipe) -> list[str]:
    """Return the names of the logged values: the total loss and its weighted terms."""
    return ["loss", "identity", "triplet", "gabor", *recipe.loss.extra]


def _check_loss_parameters(name: str, term: LossFn, feature_shape: tuple[int, ...], labels: Tensor) -> None:
    """Reject a loss term whose parameters the optimizer would not update, or that leaves one without a gradient."""
    probe = copy.deepcopy(term) if isinstance(term, nn.Module) else term  # a forward pass may update buffers
    registered = {p for p in probe.parameters() if p.requires_grad} if isinstance(probe, nn.Module) else set()
    features = torch.randn(feature_shape, generator=torch.Generator().manual_seed(0), requires_grad=True)
    try:
        output = probe(features, labels)
    except RuntimeError:  # it may hold tensors on the training device
        return
    if not isinstance(output, Tensor) or output.dim():
        raise UserError(f"loss.extra: {name} must return a scalar tensor.")
    leaves = {node.variable for node in count_autograd_consumers(output) if hasattr(node, "variable")}
    if leaves - {features} != registered:
        raise UserError(
            f"loss.extra: the trainable tensors that {name} uses are not the parameters of an nn.Module of that name. "
            "Specify an nn.Module instance that owns and uses all of them."
        )


class ModelWithLoss(nn.Module):
    """Computes a loss whose mean over ranks is the global loss, with static shapes and no host synchronization."""

    weights: Tensor

    def __init__(
        self, recipe: Recipe, identity_count: int, context: DistributedContext, pretrained: str | Pretrained = False
    ) -> None:
        super().__init__()
        model = recipe.model
        loss = recipe.loss
        train = recipe.train
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(recipe.seed)
            shape = get_feature_width(model.architecture, recipe.data.size), identity_count, model.classifiers
            self.classifiers: nn.Module
            if recipe.is_clustered:
                self.classifiers = CentroidMemory(shape[0] * len(model.architecture.branches), identity_count)
            elif loss.cosine_scale:
                self.classifiers = CosineClassifierHead(*shape)
            else:
                self.classifiers = LinearClassifierHead(*shape, model.dropout)
            self.network = create_network(model.architecture, recipe.data.size, pretrained)
            self.network.prepare_for_training()
        convert_sync_batchnorm(self.network, train.batch_size, train.norm_batch or train.batch_size, context)
        self.gabor = list_gabor_layers(self.network)
        self.precision = hardware.select_precision(train.precision, context.device)
        self.uses_triplets = recipe.task == "reid" and loss.triplet_weight > 0
        self.loss_config = loss
        # A module is copied, so that each run starts from the parameters that it was constructed with.
        terms = map(get_extra_loss, loss.extra)
        self.extra_terms = [copy.deepcopy(term) if isinstance(term, nn.Module) else term for term in terms]
        self.loss_modules = nn.ModuleList(term for term in self.extra_terms if isinstance(term, nn.Module))
        feature_shape = train.batch_size, len(model.architecture.branches), shape[0]
        labels = torch.arange(train.batch_size) // train.images_per_identity % identity_count
        for name, term in zip(loss.extra, self.extra_terms, strict=True):
            _check_loss_parameters(name, term, feature_shape, labels)
        self.rank = context.rank
        self.world_size = context.world_size
        self.rank_slice = context.get_rank_slice(train.batch_size)
        # The weights are a tensor, so that runs which differ only in them share compiled code.
        weights = torch.tensor([1, loss.triplet_weight, loss.gabor_weight, *loss.extra.values()])
        self.register_buffer("weights", weights, persistent=False)

    def forward(self, images: Tensor, labels: Tensor, dropout_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss, and the detached values of `get_loss_names`."""
        with hardware.create_autocast_context(images.device, self.precision):
            features = self.network(images)
        return self.compute_loss(features, labels, dropout_mask)

    def compute_loss(self, features: Tensor, labels: Tensor, dropout_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the same values as `forward`, from the network's `features`."""
        config = self.loss_config
        if isinstance(self.classifiers, CentroidMemory):
            features = gather_batch(features.float(), self.rank, self.world_size)
            identity = self.classifiers(features, labels, config.cluster_scale)
            labels = self.classifiers.proxy_clusters[labels]
        else:
            identity = self._compute_classifier_loss(features, labels[self.rank_slice], dropout_mask)
            if self.uses_triplets or self.extra_terms:
                features = gather_batch(features.float(), self.rank, self.world_size)
        zero = torch.zeros_like(identity)
        triplet = compute_triplet_loss(features, labels, config.triplet_margin) if self.uses_triplets else zero
        gabor = sum((layer.compute_range_violation().sum() for layer in self.gabor), zero)
        extra = [term(features, labels) for term in self.extra_terms]
        terms = torch.stack([identity, triplet, gabor, *extra]) * self.weights
        loss = terms.sum()
        return loss, torch.cat([loss[None], terms]).detach()

    def _compute_classifier_loss(self, features: Tensor, labels: Tensor, dropout_mask: Tensor) -> Tensor:
        with hardware.create_autocast_context(features.device, self.precision):
            logits = self.classifiers(features, dropout_mask)
        if scale := self.loss_config.cosine_scale:
            logits = compute_cosface_logits(logits, labels, scale, self.loss_config.cosine_margin)
        return compute_identity_loss(logits, labels)
