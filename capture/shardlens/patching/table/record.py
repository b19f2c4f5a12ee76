"""The patches of `record/`, and those of the events."""

from shardlens.patching.features import Feature

SET_UP = Feature(
    "the set-up phase",
    "what initializes, shards or loads a model may count as part of the step",
    {
        "torch.distributed.tensor": "distribute_tensor distribute_module",
        "torch.distributed.tensor.parallel": "parallelize_module",
        "torch.nn": "Module._apply Module.load_state_dict Module.apply",
        "torch.nn.init": """uniform_ normal_ trunc_normal_ constant_ ones_ zeros_ eye_ dirac_
            xavier_uniform_ xavier_normal_ kaiming_uniform_ kaiming_normal_ orthogonal_ sparse_""",
        "torch.nn.parallel": "DistributedDataParallel.__init__",
        "torch.distributed.fsdp": "FullyShardedDataParallel.__init__",
        "torch.distributed.checkpoint.state_dict": """get_state_dict set_state_dict
            get_model_state_dict set_model_state_dict
            get_optimizer_state_dict set_optimizer_state_dict""",
    },
    essential=True,
)
WRAPPED_MODULES = Feature(
    "the names of wrapped modules",
    "the paths of compiled, checkpointed and FSDP modules include their wrappers' attributes",
    {
        "torch._dynamo": "OptimizedModule.__init__/_orig_mod",
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper": """
            ActivationWrapper.__init__/_checkpoint_wrapped_module""",
        "torch.distributed.fsdp": "FullyShardedDataParallel.__init__/_fsdp_wrapped_module",
    },
)
RECIPES = Feature(
    "remembering how DTensor carries out an op",
    "each layer takes longer",
    {
        "torch": "_functionalize_unsafe_set",
        "torch._C": "_clear_DTensor_sharding_propagator_cache",
        "torch.distributed.tensor": "DTensor._op_dispatcher._custom_op_handlers",
    },
)

FEATURES = [
    RECIPES,
    SET_UP,
    WRAPPED_MODULES,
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
    Feature(
        "keeping its own code from Dynamo",
        "Dynamo compiles parts of shardlens, and reports their graph breaks",
        {"torch._dynamo.convert_frame": "CatchErrorsWrapper.__call__"},
        essential=True,
    ),
    Feature(
        "subclasses of `Tensor`",
        "a subclass that is made from another tensor fails to be created",
        {"torch": "Tensor.__new__"},
    ),
    Feature(
        "FlexAttention",
        "its backward pass is refused, as on a CPU",
        {"torch.nn.attention.flex_attention": "_validate_device"},
    ),
    Feature(
        "other builds of flash attention",
        "activating one fails without its package",
        {"torch.nn.attention": "activate_flash_attention_impl"},
    ),
    Feature(
        "DTensor's redistributions and conversions",
        "findings on `redistribute`, `to_local`, `from_local` and implicit collectives are missed",
        {
            "torch.distributed.tensor._api": """DTensor.to_local distribute_tensor
                _ToTorchTensor.forward _ToTorchTensor.backward
                _FromTorchTensor.forward _FromTorchTensor.backward redistribute_local_tensor""",
            "torch.distributed.tensor._redistribute": "Redistribute.forward Redistribute.backward",
            "torch.distributed.tensor._dispatch": "redistribute_local_tensor",
        },
        essential=True,
    ),
    Feature(
        "device meshes",
        "collectives lose the names of their mesh axes, and a mesh's own ops count as the model's",
        {
            "torch.distributed.device_mesh": """init_device_mesh DeviceMesh.__init__ DeviceMesh.mesh
                DeviceMesh._create_sub_mesh DeviceMesh._flatten DeviceMesh._unflatten
                DeviceMesh._concatenate DeviceMesh.from_group"""
        },
        essential=True,
    ),
    Feature(
        "attribution of FSDP's collectives",
        "they count as the script's own, and may be reported as its faults",
        {
            "torch.distributed.fsdp._fully_shard._fsdp_param_group": """FSDPParamGroup.__init__
                FSDPParamGroup.pre_forward FSDPParamGroup.post_forward FSDPParamGroup.unshard
                FSDPParamGroup.pre_backward FSDPParamGroup.post_backward
                FSDPParamGroup.finalize_backward"""
        },
        essential=True,
    ),
    Feature(
        "the shards of FSDP1's parameters",
        "the side view and the report show them as not distributed",
        {
            "torch.distributed.fsdp._flat_param": """FlatParamHandle.shard
                FlatParameter._init_metadata/_param_infos FlatParameter._init_metadata/_shapes
                FlatParameter._init_metadata/_shared_param_infos
                FlatParameter._init_metadata/_numels_with_padding
                FlatParameter._init_metadata/_is_padding_mask"""
        },
    ),
    Feature(
        "attribution of DDP's collectives",
        "they count as the script's own, and parameters without a gradient go unnoticed",
        {
            "torch.nn.parallel": """DistributedDataParallel.__init__
                DistributedDataParallel._ddp_init_helper DistributedDataParallel._pre_forward
                DistributedDataParallel._check_reducer_finalized""",
            "torch.distributed": "Reducer._rebuild_buckets",
        },
        essential=True,
    ),
    Feature(
        "the phases of pipeline schedules",
        "a schedule's messages and reductions may count for the wrong pass, or twice",
        {
            "torch.distributed": "ProcessGroup.send ProcessGroup.recv",
            "torch.distributed.pipelining.stage": """_PipelineStageBase.__init__
                _PipelineStageBase.get_fwd_send_ops _PipelineStageBase.get_fwd_recv_ops
                _PipelineStageBase.get_bwd_send_ops _PipelineStageBase.get_bwd_recv_ops
                _PipelineStageBase.forward_one_chunk _PipelineStageBase.perform_reduce_grad""",
            "torch.distributed.pipelining.schedules": """PipelineScheduleSingle._initialize_stage
                PipelineScheduleMulti._initialize_stages""",
        },
        essential=True,
    ),
    Feature(
        "a schedule's deferred gradient reductions",
        "where the script asks for them, they may count for the forward pass",
        {
            "torch.distributed.pipelining.stage": """
                _PipelineStageBase.start_gradient_reduction>=2.15
                _PipelineStageBase.wait_for_gradient_reduction>=2.15"""
        },
    ),
    Feature(
        "attribution of ring attention's collectives",
        "they are reported as implicit redistributions",
        {
            "torch.distributed.tensor.experimental._context_parallel._attention": """
                _templated_ring_attention _templated_ring_attention_backward"""
        },
        essential=True,
    ),
    Feature(
        "the lines of traced graphs",
        "the ops of a traced step all stand at the graph's call, and its backward pass is not seen",
        {
            "torch.fx.graph_module": "_WrappedCall.__call__",
            "torch.fx.proxy": "TracerBase.create_node/autograd_backward>=2.12",
        },
        essential=True,
    ),
    Feature(
        "named regions",
        "graphs do not show `record_function` and `annotate` blocks",
        {
            "torch.autograd.profiler": "record_function.__enter__ record_function.__exit__",
            "torch.fx.traceback": "annotate",
        },
    ),
    Feature(
        "the check of parallel plans",
        "a key of a plan that matches no module is not reported",
        {"torch.distributed.tensor.parallel": "parallelize_module"},
        essential=True,
    ),
    Feature(
        "the check of pytree registrations",
        "a `DTensorSpec` that stays registered is not reported",
        {"torch.utils._pytree": "_private_register_pytree_node"},
        essential=True,
    ),
    Feature(
        "the check of tied parameters",
        "a tie that comes apart is reported where it was made, and not in a copied model",
        {"torch.nn": "Module.to_empty Module.__setstate__"},
    ),
    Feature(
        "the check of saved models",
        "a rank that saves only its own part of the model goes unnoticed",
        {"torch": "save"},
        essential=True,
    ),
    Feature(
        "the check of token counts",
        "means over unequal numbers of tokens go unnoticed",
        {"torch.nn.functional": "cross_entropy nll_loss"},
    ),
    Feature(
        "the check of data loaders",
        "data-parallel ranks that read the same samples are not reported",
        {"torch.utils.data": "DataLoader.__init__"},
        essential=True,
    ),
    Feature(
        "reads of a tensor's numbers",
        "a pending sum that is printed or listed is not reported",
        {"torch": "Tensor.tolist Tensor.numpy Tensor.__repr__"},
        essential=True,
    ),
    Feature(
        "the freeing of gradients",
        "the estimate of memory keeps one step's gradients through the next forward pass",
        {"torch.optim": "Optimizer.zero_grad", "torch.nn": "Module.zero_grad"},
    ),
    Feature(
        "resized storages",
        "what FSDP frees is still counted as memory",
        {"torch": "UntypedStorage.resize_ UntypedStorage.size TypedStorage._size"},
        essential=True,
    ),
]
