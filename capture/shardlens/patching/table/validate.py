"""The patches of `jobs/validate/`. Without one of them, no verdict would hold."""

from shardlens.patching.features import Feature

_DROPOUTS = "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout"

FEATURES = [
    Feature(
        "validation against the unsharded model",
        "parallelization cannot be undone",
        {
            "torch.distributed.tensor": "distribute_module",
            "torch.distributed.tensor.parallel": "parallelize_module",
            "torch.distributed.fsdp": "fully_shard FSDPModule.set_gradient_divide_factor",
            "torch.distributed.fsdp._fully_shard._fsdp_param": "FSDPParam._setattr_on_modules",
            "torch.nn": "Module.__setattr__",
        },
        essential=True,
    ),
    Feature(
        "validation against the script on one rank",
        "its meshes keep their sizes",
        {
            "torch.distributed.device_mesh": (
                "init_device_mesh DeviceMesh.__init__ DeviceMesh._unflatten"
            ),
            "torch.distributed.distributed_c10d": "new_group destroy_process_group",
        },
        essential=True,
    ),
    Feature(
        "random numbers in validation",
        "the ranks and their reference draw different ones",
        {
            "torch": "dropout",
            "torch.distributed.tensor": "rand randn",
            "torch.nn.functional": f"{_DROPOUTS} scaled_dot_product_attention",
        },
        essential=True,
    ),
    Feature(
        "degrees of parallelism in JSON files",
        "a script that reads them there is not compared with itself on one rank",
        {"json": "load"},
    ),
    Feature(
        "validation on a GPU",
        "a rank may leave the GPU that it was given",
        {"torch.cuda": "set_device", "torch.accelerator": "set_device_index set_device_idx"},
        essential=True,
    ),
]
