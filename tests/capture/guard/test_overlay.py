"""Under the guard a script sees what it would see without, and the files stay as they are."""

import contextlib
import json
import shutil
import sqlite3
import subprocess
import sys
import textwrap

import pytest

from support.worker import snapshot

PREAMBLE = """
import errno, glob, gzip, logging, os, pickle, random, shutil, sqlite3, sys, tarfile, tempfile
import zipfile
from pathlib import Path

def tree():
    found = []
    top = os.getcwd() if "site-packages" in os.getcwd() else "."
    for folder, folders, files in os.walk(top):
        for path in (os.path.join(folder, name).replace(top, ".", 1) for name in folders + files):
            if os.path.islink(path):
                found.append([path, "link", os.readlink(path), os.path.exists(path)])
            elif path != "./train.py":
                found.append([path, os.path.isdir(path) or Path(path).read_text()])
    return sorted(found, key=str)

def attempt(action, *arguments):
    try:
        action(*arguments)
    except OSError as error:
        return errno.errorcode[error.errno]
"""

SCRIPTS = {
    "write, append and update": """
        with open("a", "w") as file:
            tell([file.name, file.write("new")])
        print("two", file=open("run.log", "a"), flush=True)
        with open("link/a", "r+") as file:
            file.write("NEW")
        os.truncate("b/c/a", 3)
        tell([os.path.getsize("a"), attempt(open, "a", "x"), attempt(open, "no", "r+"), tree()])
    """,
    "paths that lead nowhere": """
        open("new", "w").close()
        os.rename("link", "b/a")
        tell([attempt(os.stat, path) for path in ("b/a", "a/../no", "no/../none", "a/no")])
    """,
    "remove and make again": """
        shutil.rmtree("b")
        tell([os.path.exists("b"), os.path.exists("b/c/a"), os.access("b", os.R_OK), tree()])
        os.makedirs("b/c/d")
        tell([os.listdir("b"), os.listdir(b"b/c") == [b"d"], tree()])
    """,
    "rotate checkpoints": """
        os.rename("b", "b.old")
        shutil.copytree("b.old", "b")
        with tempfile.NamedTemporaryFile("w", delete=False) as file:
            file.write("through the temporary folder")
        shutil.move(file.name, "b/a")
        with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as file:
            file.write("atomic")
        os.replace(file.name, "a")
        Path("link").unlink()
        Path("link").symlink_to("b.old")
        tell([sorted(glob.glob("**/a", recursive=True)), Path("link/c").resolve().parent.name])
        tell([sorted(map(str, Path("b.old").rglob("*"))), tree()])
    """,
    "work in a new folder": """
        start = os.getcwd()
        os.makedirs("out/day")
        os.chdir("out/day")
        Path("note").write_text(open("../../a").read())
        tell(os.path.relpath(os.getcwd(), start))
        os.chdir(start)
        tell(tree())
    """,
    "libraries": """
        logging.basicConfig(filename="run.log", format="%(message)s")
        logging.error("logged")
        with tarfile.open("x.tar", "w") as tar, zipfile.ZipFile("x.zip", "w") as archive:
            tar.add("b")
            archive.write("a")
        with gzip.open("x.gz", "wt") as file:
            file.write("packed")
        with sqlite3.connect("x.db") as database:
            database.execute("create table runs as select 7")
        tell(sqlite3.connect("x.db").execute("select * from runs").fetchone()[0])
        tell([sorted(tarfile.open("x.tar").getnames()), gzip.open("x.gz", "rt").read()])
        zipfile.ZipFile("x.zip").extractall("unpacked")
        for name in glob.glob("x.*"):
            os.remove(name)
        tell([pickle.loads(pickle.dumps(os.remove)) is os.remove, tree()])
    """,
    "attributes and links": """
        os.chmod("a", 0o600)
        os.utime("run.log", (1, 1))
        Path("b/a").touch()
        os.link("b/a", "hard")
        shutil.copy2("a", "copy")
        os.chmod("copy", 0o604)
        with open("copy") as own, open("b/c/a") as users:
            os.fchmod(own.fileno(), 0o640), os.fchmod(users.fileno(), 0o600)
        tell([os.stat("copy").st_mode, attempt(os.chmod, "no", 0), os.path.exists(""), tree()])
    """,
    "databases and shared memory": """
        with sqlite3.connect("file:x.db?mode=rwc", uri=True) as database:
            database.executescript("pragma journal_mode=wal; create table runs as select 7")
        tell(*sqlite3.connect("file:x.db?mode=ro", uri=True).execute("select * from runs"))
        from multiprocessing.shared_memory import SharedMemory
        memory = SharedMemory(create=True, size=8)
        memory.buf[0] = 5
        tell((again := SharedMemory(memory.name)).buf[0])
        memory.unlink()
    """,
    "import what was written": """
        os.makedirs("made/package")
        Path("made/package/__init__.py").write_text("from .inner import answer")
        Path("made/package/inner.py").write_text("answer = 42")
        sys.path.append("made")
        tell(__import__("package").answer)
    """,
    "forks share the view": """
        if not os.fork():
            os.remove("a")
            Path("b/new").write_text("from the fork")
            os._exit(0)
        os.wait()
        import multiprocessing
        process = multiprocessing.get_context("spawn").Process(target=os.remove, args=["run.log"])
        process.start(), process.join()
        tell(tree())
    """,
}

PROGRAMS = """
    import io, subprocess
    def shell(command):
        return subprocess.check_output(command, shell=True, text=True)
    os.makedirs("out/day")
    Path("out/day/note").write_text("by Python")
    with tempfile.NamedTemporaryFile("w", delete=False) as file:
        file.write("moved in")
    shutil.move(file.name, "out/moved")
    os.remove("b/c/a")
    tell(shell("cat out/day/note out/moved; ls b/c"))
    shell("tar cf all.tar out/day && mkdir again && tar xf all.tar -C again && rm all.tar")
    shell("echo more >> run.log; mv a renamed; rm -r b/c; chmod 600 again/out/day/note")
    io.FileIO("native", "w").write(b"by native code")
    tell([os.stat("again/out/day/note").st_mode, tree()])
"""

RANDOM_CHANGES = """
    random.seed({seed})
    def path():
        while True:
            # The overlay makes missing parents, where the real call would fail.
            choice = "/".join(random.choices(["a", "b", "c", "link"], k=random.randint(1, 3)))
            if os.path.isdir(os.path.dirname(choice) or "."):
                return choice
    def write(mode):
        with open(path(), mode) as file:
            file.write(str(random.random()))
    actions = [
        lambda: write(random.choice("wax")), lambda: os.mkdir(path()), lambda: os.mkdir(path()),
        lambda: os.remove(path()), lambda: os.rmdir(path()), lambda: os.rename(path(), path()),
        lambda: os.rename(path(), path()), lambda: os.symlink("c", path()),
    ]
    for _ in range(60):
        tell([attempt(random.choice(actions)) is None, tree()])
"""


def assert_same_as_unguarded(worker, project, source):
    source = PREAMBLE + textwrap.dedent(source)
    copy = shutil.copytree(project, project.with_name("copy"), symlinks=True)
    tell = "import json\ndef tell(value): print(json.dumps(value), flush=True)\n"
    printed = subprocess.check_output([sys.executable, "-SBc", tell + source], cwd=copy)
    outcome = worker.run(project, source)
    outcome.assert_finished()
    assert outcome.told == list(map(json.loads, printed.splitlines()))


MOUNTED = ["mounted", "mounted_as_user"]
OLD_KERNELS = ["unconfined", "first_landlock", "mounted_on_first_landlock"]


@pytest.mark.parametrize("guarded", [*MOUNTED, "confined", *OLD_KERNELS], indirect=True)
@pytest.mark.parametrize("name", SCRIPTS)
def test_what_scripts_do(guarded, project, name):
    assert_same_as_unguarded(guarded, project, SCRIPTS[name])


@pytest.mark.parametrize("guarded", MOUNTED, indirect=True)
def test_programs_share_the_view_in_a_mount_namespace(guarded, project):
    assert_same_as_unguarded(guarded, project, PROGRAMS)


@pytest.mark.parametrize("guarded", ["mounted_as_user", *OLD_KERNELS], indirect=True)
@pytest.mark.parametrize("seed", range(28, 40))
def test_random_changes(guarded, project, seed):
    assert_same_as_unguarded(guarded, project, RANDOM_CHANGES.format(seed=seed))


@pytest.mark.parametrize("guarded", ["mounted", "confined"], indirect=True)
@pytest.mark.parametrize("seed", range(4))
def test_random_changes_to_an_installed_package(guarded, project, seed):
    installed = project.parent / "site-packages" / "package"
    shutil.copytree(project, installed, symlinks=True)
    assert_same_as_unguarded(guarded, installed, RANDOM_CHANGES.format(seed=seed))


@pytest.mark.parametrize("guarded", ["mounted", "confined"], indirect=True)
def test_a_link_in_an_untouched_package_follows_a_change_elsewhere(guarded, project):
    installed = project.parent / "site-packages" / "package"
    shutil.copytree(project, installed, symlinks=True)
    (installed / "b" / "c" / "up").symlink_to("../../a")
    source = """
        open("new", "w").close(), os.remove("a")
        tell(sorted([each.name, each.is_file()] for each in os.scandir(os.path.abspath("b/c"))))
    """
    assert_same_as_unguarded(guarded, installed, source)


@pytest.mark.parametrize("guarded", ["mounted", "confined", "unconfined"], indirect=True)
@pytest.mark.parametrize("name", ['"runs.db"', '"file:runs.db?mode=ro", uri=True'])
def test_a_database_has_the_rows_of_its_log(guarded, tmp_path, name):
    with contextlib.closing(sqlite3.connect(tmp_path / "runs.db")) as database:
        database.executescript("pragma journal_mode=wal; create table runs as select 7")
        before = snapshot(tmp_path)
        source = f"import sqlite3; tell(*sqlite3.connect({name}).execute('select * from runs'))"
        outcome = guarded.run(tmp_path, source)
        assert (outcome.told, snapshot(tmp_path)) == ([[7]], before)
    assert f"{tmp_path}/runs.db" in outcome.inputs["found"]


def test_a_missing_file_is_the_scripts_error_under_its_own_name(unconfined, project):
    outcome = unconfined.run(project, "import os; os.remove('a'); open('a')")
    assert outcome.facts("exception")[0]["message"].endswith("No such file or directory: 'a'")


def test_a_folder_of_the_cluster_need_not_exist(unconfined, project):
    source = "open('scratch/job/x', 'w').write('7'); tell(open('scratch/job/x').read())"
    assert unconfined.run(project, source).told == ["7"]


@pytest.mark.parametrize("guarded", ["mounted", "confined", "unconfined"], indirect=True)
def test_what_was_guarded_and_read_is_reported(guarded, project):
    source = """
        import os, importlib.metadata
        open("a").read(), os.listdir("b"), os.path.exists("checkpoint")
        importlib.metadata.entry_points(), __import__("importlib.util").util.find_spec("apex")
        open("new", "w").close(), open("new").read(), os.remove("run.log")
    """
    outcome = guarded.run(project, source)
    changes = {(fact["action"], fact["target"]) for fact in outcome.facts("guarded")}
    assert changes == {("write", f"{project}/new"), ("remove", f"{project}/run.log")}
    assert {f["path"] for f in outcome.facts("dependency")} == {f"{project}/a", f"{project}/b"}
    assert f"{project}/a" in outcome.inputs["found"]
    assert f"{project}/new" not in outcome.inputs["found"] + outcome.inputs["missing"]
    assert outcome.inputs["listed"] == [f"{project}/b"]
    assert {f"{project}/checkpoint", f"{project}/apex.py"} <= set(outcome.inputs["missing"])
    assert outcome.inputs["complete"]
