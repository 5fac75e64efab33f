"""Provides the engines that run a training step: DDP and DeepSpeed."""
