"""The patches of `jobs/`."""

from shardlens.patching.features import Feature

DYNAMO_UNDER_A_MODE = Feature(
    "tracing under its dispatch mode",
    "Dynamo gives up in silence, so no graph break is found",
    {
        "torch.utils._python_dispatch": """TorchDispatchMode.ignore_compile_internals
            TorchDispatchMode.supports_higher_order_operators
            TorchDispatchMode._should_skip_dynamo>=2.11"""
    },
    essential=True,
)
READING_EXPORTS = Feature(
    "reading an exported graph",
    "its DTensor inputs, its gradients or its groups are not recognised",
    {
        "torch._functorch._aot_autograd.descriptors": """SubclassGetAttrAOTInput.__init__/attr
            SubclassGetAttrAOTOutput.__init__/base""",
        "torch._library.fake_class_registry": "FakeScriptObject.__init__/real_obj",
    },
    essential=True,
)
RANDOM_STATES = Feature(
    "random states during the imports",
    "what reads its random state while it is imported finds the first rank's",
    {
        "torch": "initial_seed get_rng_state manual_seed",
        "torch.random": "initial_seed get_rng_state manual_seed",
        "random": "getstate seed",
        "numpy.random": "get_state seed",
    },
)

FEATURES = [
    DYNAMO_UNDER_A_MODE,
    READING_EXPORTS,
    Feature(
        "finding the meshes early",
        "rank 0 runs to its end before the other ranks start",
        {
            "torch.distributed.tensor": "DTensor.__init__",
            "torch.distributed.device_mesh": "DeviceMesh._get_root_mesh",
        },
    ),
    RANDOM_STATES,
    Feature(
        "entropy during the imports",
        "an unseeded generator that is made while a module is imported is the same on all ranks",
        {"os": "urandom", "random": "_urandom Random.seed"},
    ),
    Feature(
        "the place of a failed export",
        "Dynamo's error is shown at the call of the model",
        {"torch._dynamo.exc": "Unsupported.__init__/real_stack"},
    ),
    Feature(
        "finding graph breaks",
        "graph breaks, skipped frames and recompilations are missed",
        {
            "torch._dynamo.symbolic_convert": """InstructionTranslatorBase.run
                InstructionTranslatorBase.log_graph_break""",
            "torch._dynamo.config": "suppress_errors",
            "torch._dynamo.exc": "TorchDynamoException.__init__",
            "torch._dynamo.convert_frame": """compile_frame get_and_maybe_log_recompilation_reasons
                DynamoOutput.build_guards""",
        },
        essential=True,
    ),
    Feature(
        "graph breaks at the functions of `os`",
        "such a break may be missed, or be given another reason",
        {"torch._dynamo.variables": "UserDefinedObjectVariable.call_function"},
    ),
    Feature(
        "the places of exported ops",
        "the ops of an exported graph lack their lines, their modules or their DTensor level",
        {
            "torch._dynamo.output_graph": "SubgraphTracer.create_proxy",
            "torch.fx.experimental.proxy_tensor": "PythonKeyTracer.create_node",
            "torch.fx.proxy": "_COPY_META_FIELDS",
        },
        essential=True,
    ),
    Feature(
        "activation checkpointing in AOT export",
        "the exported graph saves what the script would recompute",
        {"torch.utils.checkpoint": "_checkpoint_hook.__enter__ _checkpoint_hook.__exit__"},
        essential=True,
    ),
    Feature(
        "recomputed random ops in an exported graph",
        "they show as calls that save and restore the generator",
        {"torch._functorch.partitioners": "functionalize_rng_ops"},
    ),
    Feature(
        "named regions in an exported graph",
        "a graph that Dynamo captures does not show `record_function` blocks",
        {"torch._dynamo.config": "capture_profiler_record_function>=2.11"},
    ),
    Feature(
        "dynamic sizes in an exported graph",
        "sizes that the script marks as dynamic are exported as numbers",
        {
            "torch._dynamo.decorators": """mark_dynamic/_dynamo_dynamic_indices
                maybe_mark_dynamic/_dynamo_weak_dynamic_indices"""
        },
    ),
    Feature(
        "exporting a script without a backward pass",
        "its model is exported after its process groups are gone",
        {"torch.distributed": "destroy_process_group"},
    ),
    Feature(
        "exporting a pipeline's stage",
        "`model` cannot name a stage",
        {"torch.distributed.pipelining.stage": "_PipelineStageBase.__init__"},
    ),
]
