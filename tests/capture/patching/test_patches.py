"""How a declared patch is made and undone, and what is reported when it cannot be."""

import importlib
import sys

import pytest
import torch._dynamo

from shardlens.patching import events, resolution
from shardlens.patching.features import Feature
from shardlens.patching.patches import Patches
from shardlens.patching.table import TARGETS
from support.program import write_files

LIBRARY = """
class Layer:
    def __init__(self):
        self._size = 1
    def run(self, x, scale=1):
        return x * scale
    @staticmethod
    def plain(x):
        return x
    @classmethod
    def make(cls, x):
        return cls, x
"""
ENTRIES = """Layer.run Layer.plain Layer.make Layer.gone Layer.old<2.0 +Layer.added
    Layer.__init__/_size Layer.__init__/_width"""
FEATURE = Feature("layers", "none is seen", {"library.layers": ENTRIES, "library.moved": "name"})


@pytest.fixture
def patches(tmp_path, monkeypatch):
    files = {"library/__init__.py": "__version__ = '3.1'", "library/layers.py": LIBRARY}
    write_files(tmp_path / "site-packages", files)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    monkeypatch.setattr(resolution, "_losses", {})
    monkeypatch.setattr(resolution, "_awaited", {})
    for target in FEATURE.each_target():
        monkeypatch.setitem(TARGETS, target.name, [target])
    with Patches() as patches:
        yield patches
    for name in ("library", "library.layers"):
        sys.modules.pop(name, None)


def layer_class():
    return importlib.import_module("library.layers").Layer


def causes():
    return [cause for loss in resolution.losses() for cause in loss.causes]


def test_methods_of_each_kind_are_patched_at_their_import_and_put_back(patches):
    for name in ("run", "plain", "make"):
        patches.wrap(f"library.layers:Layer.{name}", lambda original, *args: [original(*args)])
    patches.set("library.layers:Layer.added", 7)
    assert "library" not in sys.modules
    derived = type("Derived", (layer_class(),), {})
    layer = derived()
    assert (layer.run(2), layer.plain(2), layer.make(2)) == ([2], [2], [(derived, 2)])
    assert layer.added == 7
    patches.undo()
    assert (layer.run(2), layer.plain(2), layer.make(2)) == (2, 2, (derived, 2))
    assert not hasattr(layer, "added") and not causes()


def test_a_missing_name_is_a_loss_unless_it_is_for_another_torch(patches):
    patches.set("library.layers:Layer.old", 1)
    patches.set("library.layers:Layer.gone", 1)
    assert not causes()
    assert not hasattr(layer_class(), "gone") and not hasattr(layer_class(), "old")
    (loss,) = resolution.losses()
    assert loss.fields()["message"] == (
        "shardlens does not support layers on library 3.1 (`library.layers.Layer.gone` is missing)"
    )


def test_a_module_that_has_moved_is_a_loss_once_its_package_is_used(patches):
    patches.set("library.moved:name", 1)
    assert not causes()
    layer_class()
    assert causes() == ["`library.moved.name` is missing"]


def test_a_package_of_the_project_is_not_taken_for_the_library(patches, tmp_path, monkeypatch):
    write_files(tmp_path / "project", {"library/__init__.py": ""})
    monkeypatch.syspath_prepend(tmp_path / "project")
    patches.set("library.moved:name", 1)
    importlib.import_module("library")
    assert not causes()


def test_new_arguments_are_a_loss_and_wrong_ones_the_fault_of_the_caller(patches):
    patches.wrap("library.layers:Layer.run", lambda original, layer, x: -x)
    layer = layer_class()()
    with pytest.raises(TypeError, match="offset"):
        layer.run(2, offset=3)
    assert layer.run(2) == -2 and not causes()
    assert layer.run(2, scale=3) == 6
    assert causes() == ["`library.layers.Layer.run` takes other arguments"]


def test_an_attribute_of_instances_is_looked_for_in_the_code_that_sets_it(patches):
    assert resolution.exists("library.layers:Layer.__init__/_size")
    assert not resolution.exists("library.layers:Layer.__init__/_width")
    assert causes() == ["`library.layers.Layer.__init__/_width` is missing"]


def test_a_setting_of_torch_is_put_back(patches):
    patches.set("torch._dynamo.config:suppress_errors", True)
    assert torch._dynamo.config.suppress_errors
    patches.undo()
    assert torch._dynamo.config.suppress_errors is False


def test_subscribers_come_and_go_in_any_order_and_leave_no_hook(patches):
    plain, seen = torch.nn.Module._call_impl, []

    def subscriber(name):
        return lambda proceed, *args: seen.append(name) or proceed(*args)

    with Patches() as later:
        events.module_call.subscribe(patches, subscriber("first"))
        events.module_call.subscribe(later, subscriber("second"))
        assert torch.nn.Identity()(1) == 1
        patches.undo()
        torch.nn.Identity()(1)
    assert seen == ["second", "first", "second"]
    assert torch.nn.Module._call_impl is plain
