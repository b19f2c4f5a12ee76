"""Does, once and before any fork, the work that every run would repeat."""

from shardlens import jobs
from shardlens.patching.holders import holders
from shardlens.worker.warm.decisions import remember_decisions
from shardlens.worker.warm.driver import remember_cudnn_version, remember_gpu_count
from shardlens.worker.warm.dynamo_logs import skip_work_for_logs
from shardlens.worker.warm.flex_attention import remember_score_graphs
from shardlens.worker.warm.fsdp_set_up import skip_other_ranks
from shardlens.worker.warm.imports import import_ahead
from shardlens.worker.warm.large_meshes import skip_other_groups


def prepare() -> None:
    import_ahead()
    jobs.prepare()
    remember_decisions()
    remember_gpu_count()
    remember_cudnn_version()
    remember_score_graphs()
    skip_other_ranks()
    skip_other_groups()
    skip_work_for_logs()
    holders.catch_up()
