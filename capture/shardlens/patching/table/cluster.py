"""The patches of `cluster/`, and those with which `record/` follows collectives."""

from shardlens.patching.features import Feature

_C10D = "torch.distributed.distributed_c10d"

FEATURES = [
    Feature(
        "process groups",
        "the ranks cannot be given groups that meet in the simulation",
        {
            _C10D: """init_process_group _new_process_group_helper new_group new_subgroups
                split_group barrier monitored_barrier""",
            "torch.distributed": """get_backend get_backend_config TCPStore
                ProcessGroup._device_types""",
        },
        essential=True,
    ),
    Feature(
        "waiting for collectives",
        "results arrive late, and ranks that wait for each other are not found",
        {
            _C10D: "batch_isend_irecv",
            "torch.distributed": """Work.wait Work.block_current_stream Work.is_completed
                Work.get_future Work._source_rank
                ProcessGroup._start_coalescing ProcessGroup._end_coalescing""",
            "torch._C": """Future.wait Future.done Future.value Future.then
                Future.add_done_callback _collect_all wait""",
        },
        essential=True,
    ),
    Feature(
        "batches of messages in compiled code",
        "their graph breaks are given a wrong cause",
        {"torch.distributed._functional_collectives": "traceable_collective_remaps"},
    ),
    Feature(
        "collectives on Python objects",
        "they count as the collectives on tensors that torch makes for them",
        {
            _C10D: """all_gather_object gather_object broadcast_object_list scatter_object_list
                send_object_list recv_object_list"""
        },
    ),
    Feature(
        "refusing remote calls",
        "a script that uses `torch.distributed.rpc` waits until its time is up",
        {"torch.distributed.rpc": "init_rpc"},
    ),
    Feature(
        "pipeline parallelism",
        "each microbatch counts as a step",
        {
            "torch.distributed.pipelining.stage": "_PipelineStageBase.__init__",
            "torch.distributed.pipelining.schedules": """PipelineScheduleSingle.step
                PipelineScheduleMulti.step""",
        },
    ),
    Feature(
        "distributed checkpoints",
        "large tensors are written as zeros, and a checkpoint of mirrored ranks is refused",
        {
            "torch.distributed.checkpoint.state_dict_saver": "_save_state_dict async_save",
            "torch.distributed.checkpoint.state_dict_loader": "_load_state_dict",
            "torch.distributed.checkpoint.staging": "DefaultStager.__init__",
            "torch.distributed.checkpoint.default_planner": "_validate_global_plan",
            "torch.accelerator": "is_available",
            "torch": "Stream",
        },
    ),
    Feature(
        "gathering the state of sharded optimizers",
        "it fails where ranks are mirrored",
        {
            "torch.distributed.fsdp._optim_utils": "_map_param_key_to_optim_keys _OptimStateKey",
            "torch.distributed.optim.zero_redundancy_optimizer": """_broadcast_object
                ZeroRedundancyOptimizer.consolidate_state_dict""",
        },
    ),
]
