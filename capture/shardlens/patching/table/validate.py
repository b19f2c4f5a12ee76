"""The patches of `jobs/validate/`."""

from shardlens.patching.features import Feature

FEATURES: list[Feature] = []
