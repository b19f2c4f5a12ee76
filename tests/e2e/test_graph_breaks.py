from support.program import check_targets, write_files


def test_a_scripts_own_error_is_not_also_a_graph_break(tmp_path):
    script = """
        import torch
        class Net(torch.nn.Module):
            def forward(self, x):
                print("before")
                return x.sin() @ torch.ones(3)
        Net()(torch.ones(4, requires_grad=True))
    """
    write_files(tmp_path, {"train.py": script})
    checked = check_targets(tmp_path, {"train.py": {"world-size": 1}})["train.py"]
    found = [(each["rule"], each["severity"], each["line"]) for each in checked.diagnostics]
    assert found == [("runtime-error", "error", 5), ("graph-break", "note", 4)]
