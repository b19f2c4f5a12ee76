"""The patches of `jobs/`."""

from shardlens.patching.features import Feature

FEATURES: list[Feature] = []
