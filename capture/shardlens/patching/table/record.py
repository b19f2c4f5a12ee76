"""The patches of `record/`, and those of the events."""

from shardlens.patching.features import Feature

FEATURES = [
    Feature(
        "following the training step",
        "no module call, backward pass or optimizer is seen",
        {
            "torch.nn": "Module._call_impl",
            "torch.autograd": "Variable._execution_engine",
            "torch.optim": "Optimizer.__init__",
        },
        essential=True,
    ),
]
