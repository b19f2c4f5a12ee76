"""The patches of `script/`."""

from shardlens.patching.features import Feature

FEATURES: list[Feature] = []
