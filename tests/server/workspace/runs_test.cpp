#include <catch2/catch.hpp>
#include <sys/stat.h>

#include "server/workspace/capture_targets.h"
#include "server/workspace/files.h"
#include "server/workspace/run_cache.h"
#include "server/workspace/trace_codec.h"
#include "tests/support/temporary_folder.h"

namespace shardlens {
namespace {

namespace fs = std::filesystem;
using Catch::Contains;
using testing::ScopedVariable;
using testing::TemporaryFolder;

/// Shell functions for a stand-in interpreter. `next` reads up to the next run, and sets `id`.
constexpr std::string_view kShellWorker = R"sh(
here=$(dirname "$0")
echo $$ >> "$here/starts"
say() { printf '{"type":"%s","id":%s,"rank":%s,%s}\n' "$1" "${id:-0}" "${rank:-0}" "$2"; }
ready() {
  mkdir -p "$here/scratch"
  say ready '"python":"3","torch":"2","landlock":0,"scratch":"'"$here"'/scratch",'"\
"'"files":["'"$here"'/torch.py"]'
}
next() {
  while read -r request; do
    id=${request#*\"id\":}; id=${id%%,*}
    case $request in *'"type":"run"'*) printf '%s\n' "$request" >> "$here/requests"; return; esac
  done
  exit
}
begin() {
  say records '"records":[["begin",{"rank":'"${rank:-0}"',"world_size":4,"torch":"2"}],'"\
"'["file",{"path":"'"$here"'/train.py","text":"x\n  crash()\n"}]]'
}
serve() {
  ready
  while next; do
    ranks=$(echo "$request" | sed -n 's/.*"job":"record".*"ranks":\[\([0-9,]*\)\].*/\1/p')
    for rank in $(echo "${ranks:-0}" | tr , ' '); do
      begin; say records '"records":[["end","finished"]]'
      say inputs '"complete":true,"variables":["TERMINATE_ON_NAN"],'\
'"found":["'"$here"'/data"],"listed":["'"$here"'/shards"],'"\
"'"missing":["'"$here"'/checkpoint"]'
      say exit '"cause":"exited","status":0'
    done
  done
}
)sh";

struct Project {
  explicit Project(std::string_view worker) {
    request.python = folder.write_program("python", std::string(kShellWorker).append(worker));
    request.target = {.script = folder.write("train.py"), .cwd = folder.path};
    request.stages.dynamo = false;
    for (const char* name : {"data", "shards/0", "torch.py"}) folder.write(name);
  }

  [[nodiscard]] Capture capture(bool use_cache = true) const {
    return capture_targets({&request, 1}, {use_cache, 2, cache.path}).at(0);
  }
  [[nodiscard]] std::string failure() const { return capture().failures.at(0).message; }
  [[nodiscard]] long starts() const {
    return std::ranges::count(try_read_file(folder.path / "starts").value_or(""), '\n');
  }

  TemporaryFolder folder;
  TemporaryFolder cache;
  CaptureRequest request;
};

TEST_CASE("whatever a worker does, the capture ends with the cause") {
  const auto [worker, cause] = GENERATE(table<std::string, std::string>({
      {"echo 'libpython is missing' >&2; exit 127", "status 127 before it had imported torch: lib"},
      {R"(echo noise; say unusable '"message":"no torch","help":""'; next)", "no torch"},
      {"ready; next; kill -9 $$", "the Python worker was killed by signal 9"},
      {"ready; next; echo '{broken'; next", "sent a broken message"},
      {R"(ready; next; say records '"records":[["op",5]]'; next)", "trace cannot be read"},
      {R"(ready; next; say exit '"cause":"timeout"'; next)", "did not end within 300 s"},
      {R"(ready; next; say exit '"cause":"memory","limit":1048576'; next)", "limit of 1 MiB"},
      {R"(ready; next; say exit '"cause":"exited","status":7'; next)", "early, with status 7"},
  }));
  const Project project(worker);
  CHECK_THAT(project.failure(), Contains(cause));
  CHECK_FALSE(fs::exists(project.folder.path / "scratch"));
}

TEST_CASE("a crash keeps what was recorded, and points at its line") {
  const Project project(R"(ready; next; begin
    say exit '"cause":"crashed","signal":"SIGSEGV","stack":[["/lib.py",9],["'"$here"'/train.py",2]]'
    next)");
  const Capture capture = project.capture();
  CHECK(capture.ranks.at(0)->ending == Trace::Ending::kNotYet);
  CHECK(capture.failures.at(0).location ==
        Location{project.request.target.script, {{2, 2}, {2, 9}}});
}

TEST_CASE("what is missing is named without starting Python") {
  Project project("serve");
  project.request.python += "3";
  CHECK_THAT(project.failure(), Contains("cannot start"));
  project.request.target.cwd /= "gone";
  CHECK_THAT(project.failure(), Contains("gone does not exist"));
  fs::remove(project.request.target.script);
  CHECK_THAT(project.failure(), Contains("train.py does not exist"));
  CHECK(project.starts() == 0);
}

TEST_CASE("a rank outside the world is refused") {
  Project project("serve");
  project.request.stages.ranks = {1};
  CHECK(project.failure() == "there is no rank 1");
}

TEST_CASE("targets share a worker, and only CUDA validation sees the GPUs") {
  const ScopedVariable devices("CUDA_VISIBLE_DEVICES", "3");
  Project project(R"(echo "[$CUDA_VISIBLE_DEVICES]" >> "$here/devices"; serve)");
  project.request.target.validate_args = {"--small"};
  std::vector<CaptureRequest> requests(3, project.request);
  requests[1].target.world_size = 4;
  requests[2].stages.validation = ValidateStage{{{"device", "cuda"}}};
  const auto captures = capture_targets(requests, {false, 2, project.cache.path});
  CHECK(captures.at(1).ranks.size() == 4);
  CHECK(captures.at(2).validation);
  CHECK(read_file(project.folder.path / "devices") == "[]\n[3]\n");
  CHECK_THAT(read_file(project.folder.path / "requests"), Contains(R"("args":["--small"])"));
}

TEST_CASE("a hit starts no Python, and each kind of change is a miss") {
  Project project("serve");
  const auto is_hit = [&](bool use_cache = true) {
    const long before = project.starts();
    CHECK(project.capture(use_cache).ranks.at(0)->files.size() == 1);
    return project.starts() == before;
  };
  CHECK_FALSE(is_hit());
  CHECK_FALSE(is_hit(false));
  const ScopedVariable terminal("TERM_SESSION_ID", "another");
  project.folder.write("train.py");
  project.folder.write("unrelated");
  CHECK(is_hit());

  for (const char* name : {"train.py", "data", "shards/1", "checkpoint", "torch.py"}) {
    INFO(name);
    project.folder.write(name, "changed");
    CHECK_FALSE(is_hit());
    fs::remove(project.folder.path / "checkpoint");
  }
  fs::remove(project.folder.path / "shards/1");
  REQUIRE(mkfifo((project.folder.path / "shards/1").c_str(), 0600) == 0);
  CHECK_FALSE(is_hit());
  CHECK(is_hit());
  project.request.target.args = {"--more"};
  CHECK_FALSE(is_hit());
  const ScopedVariable variable("TERMINATE_ON_NAN", "1");
  CHECK_FALSE(is_hit());
  CHECK(is_hit());
}

TEST_CASE("a file that changes during its run is not cached") {
  const Project project(R"(begin() {
      sleep 0.05; echo more >> "$here/data"
      say records '"records":[["begin",{"rank":0,"world_size":1,"torch":"2"}]]'
    }; serve)");
  CHECK(project.capture().failures.empty());
  CHECK_FALSE(fs::exists(project.cache.path / "runs"));
}

Trace varied_trace() {
  Trace trace{.rank = 3, .torch_version = "2", .files = {{"/a.py", std::string(2000, 'x')}}};
  trace.types = {{"f32", 4, {2, 3}, {3, 1}, {"s0", ""}, 0, {{.dim = 1, .text = "S(1)"}}}};
  trace.calls = {{"aten.cat",
                  Call::Kind::kCollective,
                  {{.items = {{.text = "inner"}}}},
                  {0},
                  Collective{.bytes = 9, .sends = {1}}},
                 {}};
  trace.ops = {{.call = 1, .end = 1, .failed = true}};
  trace.facts = {{.kind = "limit",
                  .fields = {{"a", true},
                             {"b", 2.5},
                             {"c", std::string("c")},
                             {"d", std::vector<std::string>{"d"}}}}};
  trace.ending = Trace::Ending::kRaised;
  return trace;
}

TEST_CASE("a trace comes back from its bytes") {
  const Trace trace = varied_trace();
  const std::string bytes = encode_trace(trace);
  const Trace again = decode_trace(bytes);
  CHECK(encode_trace(again) == bytes);
  CHECK(again.facts.at(0).fields == trace.facts.at(0).fields);
  CHECK(again.calls.at(0).arguments == trace.calls.at(0).arguments);
  CHECK(again.calls.at(0).collective->sends == std::vector{1});
  CHECK(again.ending == trace.ending);
  for (std::size_t size = 0; size < bytes.size(); size += 7) {
    REQUIRE_THROWS_AS(decode_trace(bytes.substr(0, size)), std::out_of_range);
  }
}

TEST_CASE("the cache") {
  const TemporaryFolder folder;
  constexpr std::uintmax_t kLimit = 30'000;
  RunCache cache(folder.path, kLimit);
  RunCache::Verdicts verdicts;
  const RunResult result{.trace = std::make_shared<const Trace>(varied_trace()),
                         .repeatable = true};
  const auto files = [&] {
    std::vector<fs::path> found;
    for (const auto& entry : fs::recursive_directory_iterator(folder.path)) {
      if (entry.is_regular_file()) found.push_back(entry);
    }
    return found;
  };
  cache.store({}, result);

  SECTION("misses a damaged entry") {
    const fs::path file = files().at(0);
    const std::string intact = read_file(file);
    for (std::size_t place = 0; place < intact.size(); place += 13) {
      std::string damaged = intact;
      damaged[place] ^= 0x40;
      for (const std::string& text : {damaged, intact.substr(0, place)}) {
        write_file_atomically(file, text);
        REQUIRE_FALSE(cache.find({}, verdicts));
      }
    }
    cache.store({}, result);
    CHECK(cache.find({}, verdicts));
  }
  SECTION("stays within its limit, and keeps what is in use") {
    for (int rank = 1; rank < 40; ++rank) {
      cache.store({.rank = rank}, result);
      REQUIRE(cache.find({}, verdicts));
    }
    CHECK_FALSE(cache.find({.rank = 1}, verdicts));
    CHECK(files().size() * fs::file_size(files().at(0)) <= kLimit);
  }
}

}  // namespace
}  // namespace shardlens
