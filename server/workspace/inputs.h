#pragma once

#include <chrono>
#include <compare>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace shardlens {

/// The unsaved text of files, by path.
using Buffers = std::map<std::string, std::shared_ptr<const std::string>>;

/// The text that a run would read, without a byte-order mark; null if there is no such file.
[[nodiscard]] std::shared_ptr<const std::string> source_text(const std::string& path,
                                                             const Buffers& buffers);

/// Something that a run depended on, and a stamp of how it was.
struct Input {
  enum class Kind : std::uint8_t {
    kSource,  ///< The user's code, stamped by its text.
    /// A file by its size and times; a folder, or nothing, by being that; a link also by its text.
    kEntry,
    kListing,   ///< A folder, by the names in it.
    kPackages,  ///< A folder, by the packages that are installed in it.
    kVariable,  ///< Of this program's environment; `path` is its name.
    /// `path` is "all", or "most" for all but the variables of a terminal, editor or CI job.
    kEnvironment,
  };

  /// The stamp of an input that changed while the run was going.
  static constexpr std::uint64_t kUnsure = 2;

  Kind kind = Kind::kEntry;
  std::string path;
  std::uint64_t stamp = 0;  ///< 0 for what does not exist.

  [[nodiscard]] bool is_on_disk() const { return kind < Kind::kVariable; }
  auto operator<=>(const Input&) const = default;
};

using Inputs = std::vector<Input>;

/// The input as it is now.
[[nodiscard]] Input stamp_input(Input::Kind kind, std::string path, const Buffers& buffers = {});
[[nodiscard]] bool is_current(const Input& input, const Buffers& buffers = {});

/// Whether the input changed on disk after `time`, so that its stamp may not be what a run saw.
[[nodiscard]] bool changed_since(const Input& input, std::chrono::system_clock::time_point time);

}  // namespace shardlens
