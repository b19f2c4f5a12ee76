import pytest

from shardlens.jobs.validate.ranks.degrees import for_one_rank


@pytest.mark.parametrize(
    "arguments",
    [
        "--tp {}",
        "--lr 2 --cp_size={} --steps 4",
        "--tensor-model-parallel-size {0} --pipeline-model-parallel-size {0}",
        "--expert-tensor-parallel-size {}",
        "--parallelism.data_parallel_shard_degree {} --training.seq_len 64",
        "+model.tensor_parallel_size={}",
        "tp 4 --http 4 --top 4 --tp auto --dp -1 --dp 0 --tp-comm-size 4",
    ],
)
def test_only_degrees_of_parallelism_become_one(arguments):
    assert for_one_rank(arguments.format(4).split()) == arguments.format(1).split()
