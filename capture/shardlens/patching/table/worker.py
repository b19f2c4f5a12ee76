"""The patches of `worker/warm/`, which only save time."""

from shardlens.patching.features import Feature

PROPAGATOR = "DTensor._op_dispatcher.sharding_propagator"

DECISIONS = Feature(
    "remembering DTensor's sharding decisions",
    "runs take several times as long",
    {
        "torch.distributed.tensor": f"""{PROPAGATOR}.propagate_op_sharding
            {PROPAGATOR}.propagate_op_sharding_non_cached {PROPAGATOR}.op_to_rules
            {PROPAGATOR}.op_strategy_funcs {PROPAGATOR}.op_single_dim_strategy_funcs>=2.11""",
        "torch.distributed.tensor.placement_types": """MaskPartial.__init__/mask_buffer<2.11
            _MaskPartial.__init__/mask_buffer>=2.11""",
    },
)
SHARED_MESHES = Feature(
    "sharing meshes between parameters",
    "FSDP2's set-up takes longer with each rank",
    {
        "torch.distributed.device_mesh": """DeviceMesh._concatenate DeviceMesh.__init__
            DeviceMesh.__init__/_root_mesh DeviceMesh.__init__/_rank_map
            DeviceMesh.__init__/_flatten_rank_map"""
    },
)
LARGE_MESHES = Feature(
    "skipping the groups of other ranks",
    "a mesh takes longer with each rank",
    {
        "torch": "Tensor.__iter__",
        "torch.distributed.device_mesh": """DeviceMesh._init_one_process_group DeviceMesh.__eq__
            DeviceMesh.__init__/_flatten_rank_map""",
        "torch.distributed.distributed_c10d": "_world.group_count",
    },
)

FEATURES = [
    LARGE_MESHES,
    DECISIONS,
    SHARED_MESHES,
    Feature(
        "remembering how many GPUs there are",
        "each parameter's initialisation takes longer",
        {"torch.cuda": "_raw_device_count_nvml"},
    ),
    Feature(
        "remembering the graphs of `score_mod`",
        "FlexAttention takes longer in each layer",
        {"torch._higher_order_ops.flex_attention": "create_fw_bw_graph"},
    ),
    Feature(
        "skipping Dynamo's work for its logs",
        "the search for graph breaks takes longer",
        {
            "torch._dynamo.guards": "profile_guard_manager",
            "torch._dynamo.symbolic_convert": "get_funcname",
        },
    ),
    Feature(
        "skipping the shards of other ranks",
        "FSDP2's set-up takes longer with each rank",
        {"torch.distributed.fsdp._fully_shard._fsdp_param": "_chunk_with_empty"},
    ),
]
