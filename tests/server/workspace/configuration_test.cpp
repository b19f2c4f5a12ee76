#include "server/workspace/configuration.h"

#include <catch2/catch.hpp>

#include "server/workspace/candidate_scripts.h"
#include "server/workspace/files.h"
#include "server/workspace/interpreter.h"
#include "server/workspace/program.h"
#include "server/workspace/suggestion.h"
#include "server/workspace/target_edits.h"
#include "server/workspace/trust.h"
#include "tests/support/temporary_folder.h"

namespace shardlens {
namespace {

namespace fs = std::filesystem;
using Catch::Contains;
using testing::ScopedVariable;
using testing::TemporaryFolder;
using Words = std::vector<std::string>;

/// "LINE: message; help"
std::string refusal_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const SetupError& error) {
    return std::to_string(error.failure().location.range.begin.line) + ": " + error.what() + "; " +
           error.failure().help;
  }
  return "accepted";
}

TEST_CASE("hardware starts from a known GPU, and reaches the script and the estimate") {
  const Configuration configuration = parse_configuration(R"(
gpu = "ours"
[[target]]
script = "a.py"
env = { LOCAL_WORLD_SIZE = 2 }
[[target]]
script = "b.py"
gpu = "b200"
[hardware.ours]
memory = "48 GB"
like = "a100-40gb"
bf16 = "362 TFLOP/s"
capability = "8.9"
network-bandwidth = "100 Gb/s"
)",
                                                          "/p/shardlens.toml");
  const Hardware& ours = configuration.targets.at(0).settings.hardware;
  CHECK(ours.device == Device{"NVIDIA A100-SXM4-40GB", 48'000'000'000, 89, 108, 2});
  CHECK(configuration.targets.at(0).target.device == ours.device);
  CHECK(ours.bf16 == 362e12);
  CHECK(ours.network_bandwidth == 12.5e9);
  CHECK(configuration.targets.at(1).target.device.name == "NVIDIA B200");
}

TEST_CASE("wrong hardware is refused at its line") {
  const auto [text, refusal] = GENERATE(table<std::string, std::string>({
      {"gpu = 'h2000'", "1: there is no GPU called `h2000`; did you mean `h200`?"},
      {"[hardware.h100]\nlike = 'h200'", "1: there is a GPU called `h100` already"},
      {"[hardware.x]\nmemory = '80 GB'", "1: the hardware `x` has no `like`"},
      {"[hardware.x]\nlike = 'x'", "2: there is no GPU called `x`"},
      {"[hardware.x]\nmemroy = '80 GB'", "2: unknown key `memroy` in a hardware table"},
      {"[hardware.x]\nbf16 = 989", "2: `bf16` must be a dense peak with its unit"},
      {"[hardware.x]\nlink-bandwidth = '450 B/s'", "2: `link-bandwidth` must be at least 1 MB/s"},
      {"[hardware.x]\nmatmul-efficiency = 70", "2: `matmul-efficiency` must be a number from"},
      {"[hardware.x]\ncapability = 9", "2: `capability` must be a compute capability"},
      {"hardware = 'h100'", "1: `hardware` must be a table"},
  }));
  CHECK_THAT(refusal_of([&toml = text] { (void)parse_configuration(toml, "/p/shardlens.toml"); }),
             Catch::StartsWith(refusal));
}

TEST_CASE("every key reaches its field") {
  const Configuration configuration = parse_configuration(R"(
python = "env"
memory-budget = "80 GiB"
[[target]]
name = "big"
module = "pkg.train"
args = ["--layers", 4]
world-size = 64
env = { DATA = "tiny", SEED = 1 }
cwd = "src/"
steps = 2
timeout = "2 min"
memory-limit = "1.5GB"
allow-network = true
launcher = "srun"
model = "Decoder"
reference = "pkg.model:build"
validate-args = []
rules.uneven-shard = "off"
links.tp.latency = "2 us"
[[target]]
script = "a/../train.py"
[rules]
graph-break = "error"
[links.tp]
bandwidth = "400 Gb/s"
)",
                                                          "/project/shardlens.toml");
  CHECK(configuration.python == "env");
  const ConfiguredTarget& big = configuration.targets.at(0);
  CHECK(big.target == Target{.name = "big",
                             .module = "pkg.train",
                             .args = {"--layers", "4"},
                             .world_size = 64,
                             .env = {{"DATA", "tiny"}, {"SEED", "1"}},
                             .launcher = "srun",
                             .cwd = "/project/src",
                             .roots = {"/project"},
                             .steps = 2,
                             .timeout = 120,
                             .memory_limit = 1'500'000'000,
                             .allow_network = true,
                             .model = "Decoder",
                             .reference = "pkg.model:build",
                             .validate_args = Words{}});
  CHECK(big.location.range.begin.line == 4);
  CHECK(big.settings ==
        Settings{.severities = {{"graph-break", Severity::kError}, {"uneven-shard", std::nullopt}},
                 .memory_budget = std::int64_t{80} << 30,
                 .links = {{"tp", {50e9, 2e-6}}}});
  const ConfiguredTarget& plain = configuration.targets.at(1);
  CHECK(plain.target == Target{.name = "train.py",
                               .script = "/project/train.py",
                               .world_size = 8,
                               .cwd = "/project",
                               .roots = {"/project"}});
  CHECK(plain.settings == configuration.settings);
}

TEST_CASE("a mistake is named with its line and a way out") {
  const auto [text, expected] = GENERATE(table<std::string, std::string>({
      {"world_size = 2", "3: unknown key `world_size` in a target; did you mean `world-size`?"},
      {"nproc = 2", "3: unknown key `nproc` in a target; the keys there are `allow-network`"},
      {"world-size = \"8\"", "3: `world-size` must be a whole number from 1"},
      {"world-size = 0", "3: `world-size` must be a whole number from 1"},
      {"args = \"--size tiny\"", "3: `args` must be a list of strings"},
      {"args = [\n0.1]", "4: `args` must be a list of strings"},
      {"timeout = nan", "3: `timeout` must be a number of seconds"},
      {"launcher = \"slurm\"", R"(3: `launcher` must be "torchrun", "srun" or "mpirun")"},
      {"launcher = 1", "3: `launcher` must be"},
      {"allow-network = \"false\"", "3: `allow-network` must be true or false"},
      {"memory-budget = 80", "3: `memory-budget` must be a size with its unit"},
      {"memory-limit = \"8 Gb\"", "3: `memory-limit` must be a size with its unit"},
      {"reference = \"model.build\"", "3: `reference` must be a module and a function"},
      {"env = { \"A=B\" = \"\" }", "3: `A=B` cannot name an environment variable"},
      {"python = \"env\"", "3: `python` belongs to the project"},
      {"module = \"a\"", "1: this target has both"},
      {"[[target]]", "3: this target has neither"},
      {"[[target]]\nscript = \"./a.py\"", "3: the target in line 1 is also called `a.py`"},
      {"[[targets]]", "3: unknown key `targets` in the configuration; did you mean `target`?"},
      {"[tool.shardlens]", "3: `tool.shardlens` belongs in pyproject.toml"},
      {"[rules]\ngraph_breaks = \"off\"", "4: unknown rule `graph_breaks`; did you mean `graph-b"},
      {"[rules]\ngraph-break = false", "4: `graph-break` must be \"error\""},
      {"[links.tp]\nbandwith = 1", "4: unknown key `bandwith` in a link; did you mean"},
      {"name = tiny", "3: the configuration is not valid TOML"},
  }));
  const std::string whole = "[[target]]\nscript = \"a.py\"\n" + text;
  CHECK_THAT(refusal_of([&] { (void)parse_configuration(whole, "/shardlens.toml"); }),
             Catch::StartsWith(expected));
}

TEST_CASE("a mistake is underlined where it stands, also after accents and a byte-order mark") {
  try {
    (void)parse_configuration("\xEF\xBB\xBFtarget = [{ name = 'éé', step = 1 }]",
                              "/shardlens.toml");
    FAIL("accepted");
  } catch (const SetupError& error) {
    CHECK(error.failure().location.range == TextRange{{1, 27}, {1, 31}});
  }
}

TEST_CASE("a missing path is told the name that it resembles") {
  const TemporaryFolder folder;
  folder.write("mod\u00e8le/train.py");
  CHECK(suggest_path(folder.path / "mod\u00e8le/trian.py", "") == "did you mean `train.py`?");
  CHECK_THAT(suggest_path(folder.path / "mode\u0300le/train.py", ""), Contains("accents"));
  CHECK(suggest_path(folder.path / "data/train.py", "nothing like it") == "nothing like it");
}

TEST_CASE("a target outside [[target]] is told where it belongs") {
  CHECK_THAT(refusal_of([] { (void)parse_configuration("[target]", "/shardlens.toml"); }),
             Contains("in double brackets"));
  CHECK_THAT(refusal_of([] {
               (void)parse_configuration("[tool.shardlens]\nscript = 'a'", "/pyproject.toml");
             }),
             Contains("2: `script` belongs to a target; put a line [[tool.shardlens.target]]"));
}

TEST_CASE("the configuration is found from below, through links, however it was saved") {
  const TemporaryFolder folder;
  const fs::path script = folder.write("real/train.py");
  folder.write("project/sub/pyproject.toml", "not toml, and not for us");
  folder.write("project/sub/deep/pyproject.toml", "project.dependencies = ['shardlens']");
  folder.write("project/pyproject.toml",
               "\xEF\xBB\xBF[[tool.shardlens.target]]\r\nscript = 'link/train.py'\r\n");
  fs::create_directory_symlink("../real", folder.path / "project/link");
  fs::create_directory_symlink("project/sub/deep", folder.path / "door");
  const Configuration configuration = load_configuration(folder.path / "door");
  CHECK(configuration.root == folder.path / "project");
  CHECK(configuration.targets.at(0).target.script == script);

  folder.write("project/shardlens.toml");
  CHECK(load_configuration(folder.path / "door").file.filename() == "shardlens.toml");
}

TEST_CASE("a command line selects targets") {
  const TemporaryFolder folder;
  folder.write("a.py");
  folder.write("sub/b.py");
  folder.write("other/c.py");
  folder.write("other/shardlens.toml", "target = [{ name = 'c', script = 'c.py' }]");
  folder.write("shardlens.toml",
               "target = [{ name = 'tiny', script = 'a.py', args = ['x'], validate-args = [] },"
               "{ name = 'big', script = 'a.py' }]");
  const fs::path cwd = folder.path / "sub";
  const auto select = [&](const TargetSelection& selection) {
    return select_targets(load_configuration_for(selection, cwd), selection, cwd);
  };
  CHECK(select({}).size() == 2);
  CHECK(select({"../a.py"}).size() == 2);
  CHECK(select({"../other/c.py"}).at(0).target.name == "c");
  const Target tiny = select({"tiny", 4, Words{"y"}}).at(0).target;
  CHECK(std::tie(tiny.world_size, tiny.args, tiny.validate_args) ==
        std::tuple(4, Words{"y"}, std::nullopt));
  const Target loose = select({"b.py"}).at(0).target;
  CHECK(std::tie(loose.name, loose.cwd) == std::tuple("sub/b.py", cwd));
  CHECK_THAT(refusal_of([&] { select({"tiyn"}); }), Contains("did you mean `tiny`?"));
  CHECK_THAT(refusal_of([&] { select({"gone.py"}); }), Contains("sub/gone.py does not exist"));
  CHECK_THAT(refusal_of([&] { select({"."}); }), Contains("is a folder"));
  CHECK_THAT(refusal_of([&] { (void)select_targets({}, {}, cwd); }), Contains("shardlens init"));
}

TEST_CASE("adding a target leaves the rest of the file alone") {
  const TemporaryFolder folder;
  const std::string before = "# mine\r\n[tool.shardlens]\r\n[tool.ruff]\r\nfix=true";
  const fs::path file = folder.write("elsewhere.toml", before);
  fs::permissions(file, fs::perms::owner_read | fs::perms::owner_write);
  fs::create_symlink(file, folder.path / "pyproject.toml");
  const fs::path script = folder.write("say \"hi\"\n\\/train.py");
  (void)append_target(load_configuration(folder.path), folder.path / "train.py", 2);
  const Target added =
      append_target(load_configuration(folder.path), script, 4, {"--x"}).targets.at(1).target;
  CHECK(std::tie(added.script, added.world_size, added.args) ==
        std::tuple(script, 4, Words{"--x"}));
  CHECK_THAT(read_file(file), Catch::StartsWith(before + "\r\n\r\n[[tool.shardlens.target]]\r\n"));
  CHECK(fs::status(file).permissions() == (fs::perms::owner_read | fs::perms::owner_write));

  const fs::path closed = folder.write("shardlens.toml", "target = []");
  CHECK_THROWS_AS(append_target(load_configuration(folder.path), script, 2), SetupError);
  CHECK(read_file(closed) == "target = []");
}

TEST_CASE("candidate scripts are entry points that start distributed training") {
  const TemporaryFolder folder;
  const std::string mesh = "mesh = init_device_mesh('cuda', (2, 3))\n";
  for (const char* name : {"a.py", "tests/b.py", ".venv/c.py", "env/d.py", "test_e.py"}) {
    folder.write(name, mesh);
  }
  folder.write("env/pyvenv.cfg");
  folder.write("library.py", "def set_up():\n    " + mesh);
  folder.write("comment.py", "# " + mesh);
  folder.write("sub/f.py",
               "# torchrun --nnodes 2 --nproc-per-node=8\ndef main():\n"
               "    init_device_mesh('cuda', (2, tp))\nif __name__ == '__main__':\n    main()\n");
  folder.write("sub/g.py", "dist.init_process_group()");
  folder.write("sub/h.py", "from library import set_up\nset_up()\nfully_shard(model)\n");
  std::map<std::string, int> found;
  for (const CandidateScript& candidate : find_candidate_scripts(folder.path)) {
    found[candidate.script.filename()] = candidate.world_size;
  }
  CHECK(found == std::map<std::string, int>{{"a.py", 6}, {"f.py", 16}, {"g.py", 8}, {"h.py", 8}});
}

TEST_CASE("the interpreter is chosen in the documented order") {
  const TemporaryFolder folder;
  const auto environment = [&](const std::string& name) {
    folder.write(name + "/pyvenv.cfg");
    folder.write(name + "/lib/python3.12/site-packages/torch/__init__.py");
    return folder.write_program(name + "/bin/python");
  };
  const fs::path active = environment("active");
  const fs::path own = environment(".venv");
  const fs::path other = environment("other");
  const ScopedVariable virtual_env("VIRTUAL_ENV", folder.path / "active");
  const ScopedVariable conda("CONDA_PREFIX", "");
  const ScopedVariable path("PATH", other.parent_path());
  const auto choose = [&](std::string line, std::string configured, std::string editor) {
    return find_interpreter(
               {std::move(line), std::move(configured), std::move(editor), folder.path})
        .path;
  };
  CHECK(choose(other, ".venv", "active") == other);
  CHECK(choose("python", "", "") == other);
  CHECK(choose("", ".venv", "other") == own);
  CHECK(choose("", "", "other/") == other);
  CHECK(choose("", "", "") == active);
  fs::remove_all(folder.path / "active/lib");
  CHECK(choose("", "", "") == own);
  CHECK_THAT(refusal_of([&] { choose("", "gone/python", ""); }),
             Contains("`gone/python`, from the configuration, does not exist"));
}

TEST_CASE("trust covers a folder and what lies under it") {
  const TemporaryFolder folder;
  const fs::path state = folder.path / "state";
  CHECK_FALSE(TrustStore(state).is_trusted(folder.path / "a"));
  TrustStore(state).trust(folder.path / "a");
  TrustStore(state).trust(folder.path / "b");
  CHECK(TrustStore(state).is_trusted(folder.path / "a/sub"));
  CHECK(TrustStore(state).is_trusted(folder.path / "b"));
  CHECK_FALSE(TrustStore(state).is_trusted(folder.path / "ab"));
  CHECK_FALSE(TrustStore(state).is_trusted(folder.path / "a/.."));
  CHECK_THROWS_AS(TrustStore(state).trust(folder.path / "x\n/home"), SetupError);

  const std::string newer = "# shardlens trusted folders, version 2\n/\n";
  const fs::path file = folder.write("state/trusted-folders", newer);
  CHECK_FALSE(TrustStore(state).is_trusted(folder.path));
  CHECK_THROWS_AS(TrustStore(state).trust(folder.path), SetupError);
  CHECK(read_file(file) == newer);
}

TEST_CASE("the trusted folders of each release stay trusted") {
  for (const auto& release : fs::directory_iterator("tests/released")) {
    INFO(release.path());
    CHECK(TrustStore(release.path()).is_trusted("/srv/models/llama"));
    CHECK_FALSE(TrustStore(release.path()).is_trusted("/srv"));
  }
}

TEST_CASE("each version of the worker is unpacked apart, and mended when damaged") {
  const TemporaryFolder cache;
  const std::array<EmbeddedFile, 1> one = {{{"a/b.py", "one"}}};
  const std::array<EmbeddedFile, 1> two = {{{"a/b.py", "two"}}};
  const fs::path file = unpack_worker(cache.path, one) / "a/b.py";
  CHECK(read_file(unpack_worker(cache.path, two) / "a/b.py") == "two");
  fs::resize_file(file, 1);
  CHECK(unpack_worker(cache.path, one) / "a/b.py" == file);
  CHECK(read_file(file) == "one");
}

}  // namespace
}  // namespace shardlens
