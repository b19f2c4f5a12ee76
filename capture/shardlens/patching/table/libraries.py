"""The patches of `libraries/`."""

from shardlens.patching.features import Feature

FEATURES: list[Feature] = []
