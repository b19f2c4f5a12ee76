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

/// Something on disk that a run depended on, and a stamp of how it was.
struct Input {
  enum class Kind : std::uint8_t {
    kSource,   ///< The user's code, stamped by its text.
    kEntry,    ///< A file by its size and times; a folder, or nothing, by being that.
    kListing,  ///< A folder, by the names in it.
  };

  /// The stamp of an input that changed while the run was going.
  static constexpr std::uint64_t kUnsure = 2;

  Kind kind = Kind::kEntry;
  std::string path;
  std::uint64_t stamp = 0;  ///< 0 for what does not exist.

  auto operator<=>(const Input&) const = default;
};

using Inputs = std::vector<Input>;

/// The input as it is now.
[[nodiscard]] Input stamp_input(Input::Kind kind, std::string path, const Buffers& buffers = {});
[[nodiscard]] bool is_current(const Input& input, const Buffers& buffers = {});

/// Whether the input changed on disk after `time`, so that its stamp may not be what a run saw.
[[nodiscard]] bool changed_since(const Input& input, std::chrono::system_clock::time_point time);

}  // namespace shardlens
