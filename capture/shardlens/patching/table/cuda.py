"""The patches of `cuda/`."""

from shardlens.patching.features import Feature

FEATURES = [
    Feature(
        "the devices of tensors",
        "a tensor may be taken for the host's when it is the GPU's, or the other way round",
        {
            "torch": """tensor as_tensor asarray sparse_coo_tensor frombuffer get_default_device
                set_default_tensor_type empty zeros ones full rand randn randint randperm arange
                linspace eye Tensor.to Tensor.cuda Tensor.cpu Tensor.type Tensor.type_as Tensor.new
                Tensor.new_tensor Tensor._make_wrapper_subclass Tensor.pin_memory Tensor.is_pinned
                Tensor.device Tensor.is_cuda Tensor.is_cpu Tensor.get_device UntypedStorage.clone
                UntypedStorage.cuda UntypedStorage.pin_memory""",
            "torch._C._nn": "_parse_to",
            "torch._subclasses.fake_tensor": "FakeTensorMode.dispatch",
            "torch.cuda": """_lazy_init DoubleTensor FloatTensor HalfTensor BFloat16Tensor
                LongTensor IntTensor ShortTensor CharTensor ByteTensor BoolTensor""",
            "torch.distributed.device_mesh": """DeviceMesh.__init__ DeviceMesh.device_type
                DeviceMesh.__init__/_device_type""",
            "torch.distributed.fsdp": "FullyShardedDataParallel.__init__",
            "torch.nn": "DataParallel.forward",
            "torch.nn.parallel.distributed": "DistributedDataParallel.__init__",
            "torch.serialization": "default_restore_location location_tag _get_restore_location",
            "torch.utils._device": "DeviceContext.__init__",
            "torch.utils._foreach_utils": "_group_tensors_by_device_and_dtype",
            "threading": "Thread._bootstrap_inner",
        },
        essential=True,
    ),
    Feature(
        "lazy modules",
        "they cannot be moved before their first call",
        {"torch.nn.parameter": "UninitializedTensorMixin._allowed_methods"},
    ),
    Feature(
        "FSDP on the CPU",
        "`sync_module_states` is refused",
        {"torch.distributed.fsdp._init_utils": "_check_module_states_for_sync_module_states"},
    ),
    Feature(
        "`is_cuda` in compiled code",
        "compiled code takes its branches for the CPU",
        {
            "torch._dynamo.variables.tensor": """TensorVariable.method_attr_device
                TensorVariable.method_attr_is_cuda +TensorVariable.method_attr_is_cpu"""
        },
    ),
    Feature(
        "questions about the GPU in compiled code",
        "they are reported as graph breaks",
        {
            "torch._dynamo.trace_rules": "clear_lru_cache",
            "torch._dynamo.utils": "common_constant_types",
            "torch._dynamo.variables.torch": """constant_fold_functions
                TorchInGraphFunctionVariable._get_handlers""",
            "torch._dynamo.variables.tensor": "TensorVariable.call_method",
            "torch._dynamo.variables.user_defined": """UserDefinedClassVariable._in_graph_classes
                UserDefinedClassVariable.call_function""",
            "torch._guards": "Guard.create",
        },
    ),
    Feature(
        "`torch.cuda` without a GPU",
        "a call of it may end the run",
        {
            "torch._C": "_get_accelerator _accelerator_getAccelerator",
            "torch.accelerator": """is_available device_count current_stream set_stream synchronize
                empty_cache reset_peak_memory_stats reset_accumulated_memory_stats memory_allocated
                max_memory_allocated memory_reserved max_memory_reserved memory_stats
                current_accelerator set_device_index set_device_idx<2.15 current_device_index
                current_device_idx<2.15 get_memory_info empty_host_cache>=2.14
                device_index.__enter__ device_index.__exit__""",
            "torch.autograd.profiler": "emit_nvtx.__enter__ emit_nvtx.__exit__",
            "torch.cuda": """is_available device_count current_stream set_stream synchronize
                empty_cache reset_peak_memory_stats reset_accumulated_memory_stats memory_allocated
                max_memory_allocated memory_reserved max_memory_reserved memory_stats set_device
                current_device default_stream get_stream_from_external is_initialized
                is_bf16_supported is_tf32_supported can_device_access_peer
                is_current_stream_capturing get_device_name get_device_properties
                get_device_capability get_arch_list get_gencode_flags init ipc_collect
                set_sync_debug_mode get_sync_debug_mode utilization memory_usage device_memory_used
                power_draw temperature clock_rate graph_pool_handle make_graphed_callables
                mem_get_info memory_cached max_memory_cached memory_summary list_gpu_processes
                memory_snapshot host_memory_stats memory_stats_as_nested_dict
                host_memory_stats_as_nested_dict reset_max_memory_allocated reset_max_memory_cached
                reset_peak_host_memory_stats reset_accumulated_host_memory_stats
                set_per_process_memory_fraction caching_allocator_enable
                get_per_process_memory_fraction get_allocator_backend use_mem_pool
                caching_allocator_disabled>=2.14 device device_of graph CUDAGraph MemPool
                _compile_kernel _exchange_device _maybe_exchange_device""",
            "torch.cuda.memory": "_snapshot _record_memory_history _dump_snapshot",
            "torch.cuda.nccl": "version",
            "torch.cuda.nvtx": "range_push range_pop range_start range_end mark",
            "torch.cuda.profiler": "start stop",
            "torch.distributed": "is_nccl_available",
            "torch.distributed.fsdp": """+FSDPModule.set_symm_mem_for_comm
                FSDPModule.set_allocate_memory_from_process_group_for_comm""",
            "subprocess": "Popen.__init__",
        },
    ),
    Feature(
        "CUDA's streams",
        "a script that uses one may end there",
        {
            "torch": "Stream Event Tensor.record_stream",
            "torch.cuda": "Stream ExternalStream Event StreamContext stream",
        },
    ),
    Feature(
        "CUDA's random generators",
        "ranks may be taken to draw the same numbers when they do not, or the other way round",
        {
            "torch": "Generator",
            "torch.cuda": """manual_seed manual_seed_all seed seed_all initial_seed get_rng_state
                get_rng_state_all set_rng_state set_rng_state_all default_generators""",
            "torch.utils.checkpoint": "_get_device_module",
        },
        essential=True,
    ),
    Feature(
        "DTensor's random state",
        "a random DTensor on a GPU may end the run",
        {
            "torch.distributed.tensor._random": "OffsetBasedRNGTracker",
            "torch.distributed._functional_collectives": "_are_we_tracing",
        },
    ),
    Feature(
        "pinned checkpoints",
        "staging a checkpoint ends the run",
        {"torch.cuda._pin_memory_utils": "pin_memory unpin_memory"},
    ),
    Feature(
        "CUDA's autocast",
        "tensors keep their dtypes under it",
        {
            "torch": "autocast.__init__ autocast.__enter__ autocast.__exit__",
            "torch.amp": "GradScaler.__init__",
            "torch.cuda.amp.common": "amp_definitely_not_available",
        },
    ),
    Feature(
        "CUDA's attention kernels",
        "attention is the CPU's op, which DTensor cannot shard",
        {"torch._C": "_get_sdp_priority_order"},
    ),
    Feature(
        "CUDA's fused RMS norm",
        "the norm is several ops, with more collectives",
        {"torch": "ops.aten._fused_rms_norm_backward"},
    ),
    Feature(
        "all-to-all between shards",
        "it is shown as an all-gather",
        {"torch.distributed.tensor._collective_utils": "shard_dim_alltoall"},
    ),
    Feature(
        "foreach optimizers",
        "a compiled optimizer loops over its parameters",
        {"torch.utils._foreach_utils": "_get_foreach_kernels_supported_devices"},
    ),
    Feature(
        "capturable optimizers",
        "a compiled one refuses its parameters",
        {"torch.optim.optimizer": "_get_capturable_supported_devices"},
    ),
    Feature(
        "`SyncBatchNorm`",
        "its first call ends the run",
        {
            "torch": """batch_norm_stats batch_norm_gather_stats_with_counts batch_norm_elemt
                batch_norm_backward_reduce batch_norm_backward_elemt"""
        },
    ),
    Feature(
        "Triton kernels",
        "a launch ends the run",
        {
            "triton": "runtime.JITFunction.run runtime.Autotuner.run",
            "builtins": "__import__",
            "torch.library": "wrap_triton",
        },
    ),
    Feature(
        "Triton kernels in compiled code",
        "a launch is reported as a graph break",
        {"torch.utils._triton": "has_triton has_triton_tensor_descriptor_host_tma"},
    ),
]
