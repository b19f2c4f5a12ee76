"""The guard around real torch."""

import pytest

pytestmark = pytest.mark.compat


def test_checkpoints_are_written_to_the_overlay_and_read_back(torch_worker, project):
    source = """
        import os, numpy, torch
        ids = torch.arange(5)
        torch.save(ids, "a")
        assert torch.load("a").tolist() == torch.load("a", mmap=True).tolist() == ids.tolist()
        numpy.savetxt("b/a", [1, 2]), numpy.arange(3).tofile("b/raw"), numpy.save("b/x", [4])
        assert numpy.loadtxt("b/a").sum() + numpy.load("b/x.npy")[0] == 7
        assert torch.from_file("b/raw", size=3, dtype=torch.int64).tolist() == [0, 1, 2]

        torch.save(torch.empty(2**15, 2**15), "huge.pt")
        status = os.stat("huge.pt")
        assert status.st_size > 2**32 and status.st_blocks < 2**12
    """
    torch_worker.run(project, source).assert_finished()


def test_safetensors_are_written_to_the_overlay_and_read_back(torch_worker, project):
    source = """
        import torch
        from safetensors.torch import load_file, save_file
        save_file({"ids": torch.arange(3)}, "a")
        assert load_file("a")["ids"].tolist() == [0, 1, 2]
    """
    torch_worker.run(project, source).assert_finished()


def test_other_ranks_see_what_rank_0_wrote_when_they_would(torch_worker, project):
    source = """
        import os, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        def write(name):
            if dist.get_rank() == 0:
                os.makedirs("out", exist_ok=True)
                print(name, file=open(name + ".part", "w"), end="", flush=True)
                os.replace(name + ".part", name)

        assert not os.path.exists("out/last")
        try:
            raise AssertionError(open("out/last"))
        except FileNotFoundError:
            pass
        write("out/vocabulary"), write("a")
        dist.barrier()
        assert os.listdir("out") == ["vocabulary"] and open("a").read() == "a"
        dist.all_reduce(torch.ones(1 << 20))
        write("out/config"), write("out/ready")
        while not os.path.exists("out/ready"):
            time.sleep(0.01)
        assert open("out/config").read() == "out/config"
        write("out/last")
    """
    for outcome in torch_worker.run_together(project, source, 2).values():
        outcome.assert_finished()


def test_ranks_that_race_for_a_file_each_keep_their_own(torch_worker, project):
    source = """
        import os, pathlib, shutil, torch.distributed as dist
        dist.init_process_group("gloo")
        rank, path = dist.get_rank(), pathlib.Path("out/last")
        shutil.rmtree("b")
        os.mkdir("out")
        for _ in range(20):
            path.write_text(str(rank))
            assert path.read_text() == str(rank)
        dist.barrier()
        if rank == 2:
            path.write_text("final")
            os.makedirs("out/step.part")
            pathlib.Path("out/step.part/weights").write_text("w")
            os.rename("out/step.part", "out/step")
            dist.send_object_list([None], 1)
        elif rank == 1:
            dist.recv_object_list([None], 2)
            dist.send_object_list([None], 0)
        else:
            dist.recv_object_list([None], 1)
        assert sorted(os.listdir("out")) == ["last", "step"] and path.read_text() == "final"
        assert os.listdir("out/step") == ["weights"]
        dist.barrier()
        if rank == 1:
            shutil.rmtree("out")
        dist.barrier()
        assert not os.path.exists("out") and not os.path.exists("b")
    """
    for outcome in torch_worker.run_together(project, source, 3).values():
        outcome.assert_finished()


def test_a_cache_that_ranks_fill_under_a_lock_is_never_seen_half_full(torch_worker, project):
    source = """
        import fcntl, os, time, torch.distributed as dist
        dist.init_process_group("gloo")
        time.sleep(0.1 * dist.get_rank())
        with open("cache.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not any(os.path.exists("cache") for _ in range(5)):
                try:
                    open("cache/first")
                except FileNotFoundError:
                    os.mkdir("cache")
                    open("cache/first", "w").close()
                    time.sleep(0.3)
                    open("cache/second", "w").close()
            assert sorted(os.listdir("cache")) == ["first", "second"]
    """
    for outcome in torch_worker.run_together(project, source, 2).values():
        outcome.assert_finished()


def test_a_store_orders_the_use_of_files(torch_worker, project):
    source = """
        import os, torch.distributed as dist
        store = dist.TCPStore("localhost", 29501)
        if os.environ["RANK"] == "0":
            open("data", "w").close()
            store.set("written", "1")
        store.wait(["written"])
        assert os.path.exists("data")
    """
    for outcome in torch_worker.run_together(project, source, 2).values():
        outcome.assert_finished()


def test_dynamo_breaks_at_open_as_it_does_without_the_guard(torch_worker, project):
    source = """
        import torch
        @torch.compile
        def step(x):
            log = open("run.log", "a")
            return x + 1
        step(torch.ones(2))
    """
    (graph_break,) = torch_worker.run(project, source, job="dynamo").facts("graph_break")
    assert "`open`" in graph_break["reason"] and "shardlens" not in str(graph_break)


def test_a_distributed_checkpoint_gives_back_its_small_tensors(torch_worker, project):
    source = """
        import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
        dist.init_process_group("gloo")
        dcp.save({"small": torch.arange(4.0), "large": torch.ones(1 << 20)}, checkpoint_id="out")
        state = {"small": torch.zeros(4), "large": torch.zeros(1 << 20)}
        dcp.load(state, checkpoint_id="out")
        assert state["small"].tolist() == [0, 1, 2, 3]
    """
    for outcome in torch_worker.run_together(project, source, 2).values():
        outcome.assert_finished()


def test_ranks_see_what_the_programs_of_others_wrote(torch_worker, project):
    if not torch_worker.greeting["namespaces"]:
        pytest.skip("needs mount namespaces")
    source = """
        import os, subprocess, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        if dist.get_rank() == 0:
            subprocess.run("mkdir -p x/y; echo 7 > x/y/z; mv x data; rm a", shell=True, check=True)
            open("note", "w").close()
        dist.barrier()
        dist.all_reduce(torch.ones(1))
        assert open("data/y/z").read() == "7\\n" and not os.path.exists("a")
        assert subprocess.check_output("cat note data/y/z", shell=True) == b"7\\n"
    """
    for outcome in torch_worker.run_together(project, source, 2).values():
        outcome.assert_finished()
