#include "server/workspace/run_cache.h"

#include <algorithm>
#include <array>
#include <fstream>
#include <functional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "server/syntax/hash.h"
#include "server/workspace/files.h"
#include "server/workspace/folders.h"
#include "server/workspace/program.h"
#include "server/workspace/run_messages.h"
#include "server/workspace/trace_codec.h"
#include "server/workspace/worker_environment.h"

namespace shardlens {

namespace fs = std::filesystem;

namespace {

// An entry is made of sections, each with its size and checksum: the format and the program, the
// run's inputs, its libraries, its output, and the trace of each rank.
constexpr std::string_view kFormat = "shardlens run 2 ";
/// Entries for one run with other inputs, so that an undo or another branch still hits.
constexpr std::size_t kVariants = 4;

std::uint64_t checksum(std::string_view bytes) { return std::hash<std::string_view>{}(bytes); }

void append_section(std::string& entry, std::string_view bytes) {
  const std::array<std::uint64_t, 2> header = {bytes.size(), checksum(bytes)};
  entry.append(reinterpret_cast<const char*>(header.data()), sizeof header).append(bytes);
}

/// Throws std::out_of_range for a damaged section.
std::string read_section(std::istream& entry, std::uintmax_t entry_size) {
  std::array<std::uint64_t, 2> header{};
  entry.read(reinterpret_cast<char*>(header.data()), sizeof header);
  if (header[0] > entry_size) throw std::out_of_range("damaged cache entry");
  std::string bytes(header[0], '\0');
  entry.read(bytes.data(), std::ssize(bytes));
  if (!entry || checksum(bytes) != header[1]) throw std::out_of_range("damaged cache entry");
  return bytes;
}

bool all_current(const Inputs& inputs, const Buffers& buffers) {
  return std::ranges::all_of(inputs, [&](const Input& one) { return is_current(one, buffers); });
}

struct Stored {
  fs::path path;
  fs::file_time_type used;
  std::uintmax_t size = 0;
};

/// The most recently used first.
std::vector<Stored> entries_under(const fs::path& folder) {
  std::vector<Stored> entries;
  std::error_code error;
  for (fs::recursive_directory_iterator entry(folder, error);
       !error && entry != fs::recursive_directory_iterator(); entry.increment(error)) {
    std::error_code gone;
    Stored stored{entry->path(), entry->last_write_time(gone), entry->file_size(gone)};
    if (!gone) entries.push_back(std::move(stored));
  }
  std::ranges::sort(entries, std::greater{}, &Stored::used);
  return entries;
}

std::optional<RunResult> load(const Stored& stored, const RunSpec& spec,
                              RunCache::Verdicts& verdicts) {
  std::ifstream entry(stored.path, std::ios::binary);
  const auto next = [&] { return read_section(entry, stored.size); };
  if (next() != std::string(kFormat) + program_identity()) return std::nullopt;
  RunResult result{.inputs = decode_inputs(next()), .repeatable = true};
  if (!all_current(result.inputs, spec.buffers)) return std::nullopt;
  const std::string libraries = next();
  const auto [verdict, is_new] = verdicts.try_emplace(checksum(libraries));
  if (is_new) {
    auto decoded = std::make_shared<const Inputs>(decode_inputs(libraries));
    if (all_current(*decoded, {})) verdict->second = std::move(decoded);
  }
  if (!verdict->second) return std::nullopt;
  result.libraries = verdict->second;
  result.output = next();
  result.trace = std::make_shared<const Trace>(decode_trace(next()));
  result.others.resize(spec.reporting_ranks().size() - 1);
  for (RunResult& other : result.others) {
    other.trace = std::make_shared<const Trace>(decode_trace(next()));
  }
  return result;
}

fs::path folder_for(const RunOptions& options) {
  try {
    if (options.use_cache) return options.cache.empty() ? cache_folder() : options.cache;
  } catch (const SetupError&) {
    // The first run reports it: the worker needs the same folder.
  }
  return {};
}

}  // namespace

RunCache::RunCache(const fs::path& cache, std::uintmax_t max_bytes)
    : folder_(cache.empty() ? cache : cache / "runs"), max_bytes_(max_bytes) {}

RunCache::RunCache(const RunOptions& options) : RunCache(folder_for(options)) {}

std::optional<RunResult> RunCache::find(const RunSpec& spec, Verdicts& verdicts) const {
  if (folder_.empty() || spec.job == Job::kValidate) return std::nullopt;
  std::error_code ignored;
  for (const Stored& stored : entries_under(folder_of(spec))) {
    if (stored.path.filename().string().starts_with('.')) continue;  // Still being written.
    try {
      if (auto result = load(stored, spec, verdicts)) {
        fs::last_write_time(stored.path, fs::file_time_type::clock::now(), ignored);
        return result;
      }
    } catch (const std::out_of_range&) {
      fs::remove(stored.path, ignored);
    }
  }
  return std::nullopt;
}

void RunCache::store(const RunSpec& spec, const RunResult& result) {
  if (folder_.empty() || spec.job == Job::kValidate || !result.repeatable) return;
  const std::string inputs = encode_inputs(result.inputs);
  std::string entry;
  append_section(entry, std::string(kFormat) + program_identity());
  append_section(entry, inputs);
  append_section(entry, encode_inputs(result.libraries ? *result.libraries : Inputs()));
  append_section(entry, result.output);
  append_section(entry, encode_trace(*result.trace));
  for (const RunResult& other : result.others) append_section(entry, encode_trace(*other.trace));
  if (entry.size() > max_bytes_ / 4) return;

  const fs::path folder = folder_of(spec);
  const fs::path file = folder / fmt::format("{:016x}", checksum(inputs));
  std::error_code ignored;
  fs::create_directories(folder, ignored);
  try {
    write_file_atomically(file, entry);
  } catch (const SetupError&) {
    return;
  }
  fs::last_write_time(file, fs::file_time_type::clock::now(), ignored);
  const std::vector<Stored> variants = entries_under(folder);
  for (std::size_t old = kVariants; old < variants.size(); ++old) {
    fs::remove(variants[old].path, ignored);
  }
  if (!bytes_ || (*bytes_ += entry.size()) > max_bytes_) trim();
}

fs::path RunCache::folder_of(const RunSpec& spec) const {
  RunSpec plain = {spec.python, spec.target, spec.job, spec.rank, spec.options};
  plain.ranks = spec.ranks;
  plain.library_loops = spec.library_loops;
  plain.target.timeout = 0;  // A run that timed out is not kept, so the limit changes no entry.
  syntax::Hash hash;
  hash.add(program_identity()).add(spec.python.string()).add(run_message(0, plain, {}));
  for (const auto& [name, value] : inherited_environment()) {
    if (is_read_natively(name)) hash.add(name).add(value);
    if (name == "PYTHONPATH") hash.add(resolved(".").string());
  }
  return folder_ / fmt::format("{:016x}", hash.value());
}

void RunCache::trim() {
  const std::vector<Stored> entries = entries_under(folder_);
  std::uintmax_t total = 0;
  for (const Stored& stored : entries) total += stored.size;
  // Well below the limit, so that the next entries need no count.
  const std::uintmax_t goal = total > max_bytes_ ? max_bytes_ / 4 * 3 : total;
  for (auto oldest = entries.rbegin(); total > goal; ++oldest) {
    std::error_code ignored;
    fs::remove(oldest->path, ignored);
    fs::remove(oldest->path.parent_path(), ignored);
    total -= oldest->size;
  }
  bytes_ = total;
}

}  // namespace shardlens
