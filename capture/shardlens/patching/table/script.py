"""The patches of `script/`."""

from shardlens.patching.features import Feature

FEATURES = [
    Feature(
        "`torch.compile`",
        "compiled code runs under the real compiler, and its ops and graph breaks are not seen",
        {"torch": "compile", "torch.nn": "Module.compile"},
        essential=True,
    ),
    Feature(
        "compiled autograd functions",
        "a `backward` that leaves out its last gradients fails, though compiled code may do so",
        {"torch.autograd.function": "BackwardCFunction.apply"},
    ),
    Feature(
        "regional Inductor",
        "a script that compiles regions of its traced step starts the real compiler",
        {"torch.fx.passes.regional_inductor": "regional_inductor"},
    ),
    Feature(
        "scripts that start their own ranks",
        "what those ranks do is not seen",
        {
            "torch.multiprocessing": "spawn start_processes",
            "multiprocessing.process": "BaseProcess.start",
        },
        essential=True,
    ),
]
