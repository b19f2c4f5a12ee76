"""`shardlens graph` on real torch."""

import json
from collections import Counter

import pytest


def collectives(graph):
    counts = Counter()
    for row in graph["collectives"]:
        counts[row["phase"], row["kind"], row["axis"]] += row["count"]
    return counts


def named(ports, role):
    return [port["name"] for port in ports if port["role"] == role]


def nodes(graph, **fields):
    return [node for node in graph["nodes"] if all(node[k] == v for k, v in fields.items())]


@pytest.fixture(scope="module")
def by_dynamo(project):
    """Only what torch 2.10 is tested on."""
    return project.graphs("mlps flex")


@pytest.fixture(scope="module")
def by_aot(project):
    return project.graphs("mlps regions --export-path aot")


def test_every_graph_defines_each_name_once_and_before_its_use(project, joint):
    views = ["--source recorded", "--level local", "--part forward", "--part backward"]
    for graphs in (joint, *map(project.graphs, views)):
        for graph in graphs.values():
            given = graph["inputs"] + (graph["saved"] if graph["part"] == "backward" else [])
            known = [port["name"] for port in given]
            for node in graph["nodes"]:
                assert set(node["inputs"]) <= set(known), (graph["target"], node["call"])
                known += [output["name"] for output in node["outputs"]]
            assert len(set(known)) == len(known), graph["target"]
            assert {port["name"] for port in graph["outputs"]} <= set(known), graph["target"]


def test_exported_and_recorded_graphs_communicate_alike(project, joint):
    recorded = project.graphs("mlps nested flex gathered no-fsdp --source recorded")
    for name, graph in recorded.items():
        assert joint[name]["path"] == "dynamo"
        assert joint[name]["collectives"] == graph["collectives"], name


def test_a_product_is_printed_in_pytorchs_notation(project, joint):
    text = project.text("product")
    assert "mm: DTensor(f32[8, 128], S(0)) = aten.mm(A, B)\n" in text
    assert "B.grad: DTensor(f32[128, 128], P(sum)) = aten.mm(" in text


@pytest.mark.parametrize(
    "option", [pytest.param("", marks=pytest.mark.compat), "--export-path aot"]
)
def test_two_mlps_reduce_twice_forward_and_once_backward(project, by_dynamo, request, option):
    if option:
        request.getfixturevalue("by_aot")
    graph = project.graph(f"mlps {option}")
    assert graph["path"] == ("aot" if option else "dynamo")
    forward, backward = {("forward", "all_reduce", "tp"): 2}, {("backward", "all_reduce", "tp"): 1}
    assert collectives(graph) == forward | backward
    assert collectives(project.graph(f"mlps {option} --part forward")) == forward
    assert collectives(project.graph(f"mlps {option} --part backward")) == backward

    for phase in ("forward", "backward"):
        annotated = {node["module"] for node in nodes(graph, phase=phase, regions=["stage=0"])}
        others = {node["module"] for node in nodes(graph, phase=phase, regions=[])}
        assert annotated == {"first", "first.up", "first.down"}
        assert others == {"second", "second.up", "second.down"}
    (relu,) = nodes(graph, op="aten.threshold_backward", module="first")
    assert (relu["file"], relu["line"], relu["column"]) == ("mlps.py", 18, 18)
    assert relu["outputs"][0]["name"] == "up.grad"


def test_the_partition_lists_what_is_saved(project, joint):
    text = project.text("mlps --part backward")
    assert "# partition: by the min-cut partitioner\n" in text
    assert "saved for backward:  # 4 tensors, 1 KiB on this rank\n" in text
    assert "\n  hidden: f32[8, 8]  # 256 B\n" in text


def test_the_decoder_is_exported_without_fsdp_and_recorded_with_it(project, joint):
    assert "# source: Decoder exported by path dynamo" in project.text("no-fsdp")
    text = project.text("decoder")
    assert "# source: recorded" in text and "wrapped by FSDP2" in text
    assert "blocks.1 (Block): same as blocks.0" in text
    assert collectives(joint["decoder"]).total() == 34
    assert len(named(joint["decoder"]["outputs"], "gradient")) == 21


def test_ports_are_named_after_what_they_are(joint):
    graph = joint["nested"]
    assert [(port["role"], port["name"], port["type"]) for port in graph["inputs"]][:2] == [
        ("parameter", "project.weight", "DTensor(f32[32, 16], S(0))"),
        ("buffer", "calls", "f32[]"),
    ]
    pair = ["batch['pair'][0]", "batch['pair'][1]"]
    assert named(graph["inputs"], "input") == [*pair, "gain", "extras.offset"]
    assert named(graph["inputs"], "tangent") == ["output['scores'].grad"]
    assert named(graph["outputs"], "output")[1:] == ["output['scores']", "output['mean']"]
    gradients = ["project.weight.grad", "batch['pair'][0].grad", "gain.grad"]
    assert named(graph["outputs"], "gradient") == gradients


def test_a_dimension_marked_dynamic_stays_symbolic(project, joint):
    size = joint["nested"]["inputs"][2]["shape"][0]
    text = project.text("nested")
    assert f"# dynamic: bytes are counted for {size} = 6\n" in text
    assert f"project: DTensor(f32[{size}, 32], S(1))" in text
    assert f"output['scores']: f32[2*{size}, 8]" in text


def test_sizes_that_depend_on_data_are_symbols_too(project, joint):
    graph = joint["routed"]
    assert graph["path"] == "dynamo"
    assert "count as 0 bytes" in graph["notes"][0]
    assert len(nodes(graph, op="aten._local_scalar_dense")) == 4
    assert "u" in nodes(graph, op="all_to_all")[1]["outputs"][0]["shape"][0]


def test_a_plain_function_is_exported(project, joint):
    text = project.text("function")
    assert "# source: gated exported by path dynamo" in text
    assert "gradient weight.grad: DTensor(f32[16, 16], P(sum))" in text


def test_the_parameters_of_a_model_that_is_gone_keep_their_names(project, joint):
    gradients = named(project.graph("regions --source recorded")["outputs"], "gradient")
    assert set(gradients) == {"x.grad", *(f"blocks.{n}.expert.weight.grad" for n in range(4))}


@pytest.mark.parametrize("option", ["", "--export-path aot", "--source recorded"])
def test_regions_and_checkpointing_on_every_path(project, joint, by_aot, option):
    text = project.text(f"regions {option}")
    assert "region moe=dispatch:  # 2 nodes, 1 collective, 512 B\n" in text
    assert "region compile_with_inductor=0:  # 3 nodes; marked for Inductor\n" in text
    assert text.count("region loss:") == 2
    backward = project.graph(f"regions {option} --part backward")
    again = {node["module"] for node in nodes(backward, op="aten.tanh", recomputed=True)}
    assert again == {f"blocks.{index}" for index in range(4)}
    assert sum(port["bytes"] for port in backward["saved"]) <= 4 * 512


def test_wrappers_autocast_dropout_and_a_custom_backward(project, joint):
    graph = project.graph("custom --part backward")
    assert graph["path"] == "dynamo" and graph["notes"] == []
    assert named(graph["outputs"], "gradient") == ["embed.weight.grad", "block.linear.weight.grad"]
    assert {node["outputs"][0]["dtype"] for node in nodes(graph, op="aten.mm")} == {"bf16"}
    assert len(nodes(graph, op="aten.native_dropout", recomputed=True, module="block")) == 1
    assert {(node["module"], node["recomputed"]) for node in nodes(graph, line=18)} == {
        ("block", False)
    }


@pytest.mark.compat
def test_flex_attention_has_its_block_mask_and_subgraphs(by_dynamo):
    graph = by_dynamo["flex"]
    assert graph["source"] == "exported"
    for op in ("higher_order.flex_attention", "higher_order.flex_attention_backward"):
        (node,) = nodes(graph, op=op)
        assert node["inductor"] and {"mask.kv_indices", "slopes"} <= set(node["inputs"])
    subgraphs = {subgraph["name"]: subgraph for subgraph in graph["subgraphs"]}
    (comparison,) = subgraphs["sdpa_mask0"]["nodes"]
    assert (comparison["call"], comparison["line"]) == ("aten.ge.Tensor(q_index, kv_index)", 31)
    assert "sdpa_mask0]" in nodes(graph, op="higher_order.flex_attention")[0]["call"]


def test_failed_paths_are_told_on_the_users_line(project, joint):
    graph = joint["branch"]
    assert graph["source"] == "recorded"
    assert [(d["path"], d["line"]) for d in graph["diagnostics"]] == [("dynamo", 15), ("aot", 15)]

    refused = project.run("graph branch --source exported")
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "branch.py:15" in refused.stderr and "Data-dependent branching" in refused.stderr


def test_check_gives_the_rules_about_exports(project, joint):
    process = project.run("check branch inference --export --format json")
    found = {(d["rule"], d["file"], d["line"]) for d in json.loads(process.stdout)["diagnostics"]}
    assert found >= {
        ("export-failure", "branch.py", 15),
        ("export-failure", "inference.py", 12),
        ("global-state-leak", "inference.py", 13),
    }


def test_a_step_without_a_backward_is_not_called_joint(joint):
    assert joint["inference"]["part"] == "forward"


def test_strict_export_that_loses_the_backward_is_not_called_joint(project):
    graphs = project.graphs("mlps function --export-path strict")
    assert graphs["function"]["part"] == "joint"
    assert (graphs["mlps"]["path"], graphs["mlps"]["part"]) == ("strict", "forward")
    assert "lost the backward" in graphs["mlps"]["notes"][0]


def test_another_module_can_be_named(project):
    graph = project.graph("mlps --model second --export-path aot")
    assert named(graph["inputs"], "parameter")[0] == "up.weight"
    assert "x.grad" in named(graph["outputs"], "gradient")


def test_the_passes_are_checked_against_another_rank(project, joint):
    bucket = project.graph("gathered --pass bucket")["pass"]
    assert (bucket["before"]["collectives"], bucket["after"]["collectives"]) == (8, 2)
    assert bucket["agreeing_ranks"] == [1]
    assert "overlap computation: 0 of 4 -> 3 of 4\n" in project.text("gathered --pass prefetch")


def test_two_ranks_are_compared(project):
    text = project.text("branch --diff 1 --source recorded")
    assert text.startswith("--- rank 0 (recorded)\n+++ rank 1 (recorded)\n")
    assert "\n-    output: f32[2, 4] = aten.sin(y)\n" in text


def test_the_text_is_the_same_from_run_to_run(project, joint):
    assert project.text("nested --no-cache") == project.text("nested")


def test_colour_folding_and_dot(project, joint):
    assert "\x1b[" not in project.text("gathered")
    assert "\x1b[35mS(0)\x1b[0m" in project.text("gathered --color always")
    assert "same as" not in project.text("gathered --no-fold")
    assert project.text("gathered --format dot").startswith("digraph shardlens {")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--rank 8", "mlps has no rank 8"),
        ("--diff -1", "mlps has no rank -1"),
        ("--diff 1 --format json", "--diff compares text"),
        ("--pass bucket --level dtensor", "a pass rewrites the local graph"),
        ("--export-path aot --source recorded", "--export-path is about exported graphs"),
    ],
)
def test_contradictions_are_refused_before_any_run(project, arguments, cause):
    process = project.run(f"graph mlps {arguments}")
    assert (process.returncode, process.stdout) == (2, "")
    assert cause in process.stderr and "starting Python" not in process.stderr
