"""The patches of `cluster/`."""

from shardlens.patching.features import Feature

FEATURES: list[Feature] = []
