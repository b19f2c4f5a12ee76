"""The patches of torch in `guard/`."""

from shardlens.patching.features import Feature

FEATURES = [
    Feature(
        "saving to its scratch folder",
        "what `torch.save` writes is refused or, without Landlock, changes your files",
        {
            "torch.serialization": """_open_zipfile_writer_file.__init__
                _open_zipfile_writer_file.__enter__"""
        },
        essential=True,
    ),
    Feature(
        "the files of TorchScript, the profiler and `from_file`",
        "writing them is refused or, without Landlock, changes your files",
        {
            "torch": """_C.import_ir_module _C.ScriptModule.save _C.ScriptFunction.save
                _C._autograd._ProfilerResult.save UntypedStorage.from_file from_file"""
        },
    ),
]
