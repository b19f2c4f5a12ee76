"""The patches of `cuda/`."""

from shardlens.patching.features import Feature

FEATURES: list[Feature] = []
