#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/syntax/calls.h"
#include "server/syntax/document.h"
#include "server/trace/capture.h"

namespace shardlens {

/// The user's files as they ran, parsed when first asked for. For one thread. Every question about
/// an unknown file has an empty answer.
class Sources {
 public:
  /// Refers to the capture's texts.
  explicit Sources(const Capture& capture);

  /// The files whose text holds `needle`; none of them is parsed for this.
  [[nodiscard]] std::vector<std::string> files_with(std::string_view needle) const;
  [[nodiscard]] const syntax::Document* document(const std::string& path) const;
  [[nodiscard]] syntax::Node node(const Location& location) const;
  [[nodiscard]] std::optional<syntax::CallSite> call(const Location& location) const;

  /// The code there, if it is one line and short enough to quote in a message.
  [[nodiscard]] std::string excerpt(const Location& location) const;
  /// The target of the assignment whose value holds `location`: "x" for `x = f(y) + 1`.
  [[nodiscard]] std::string assigned_name(const Location& location) const;
  /// Whether the value there decides a branch or a loop, at once or through names.
  [[nodiscard]] bool steers_control(const Location& location) const;
  /// Whether the expression at `use` takes the value there, at once or through names.
  [[nodiscard]] bool flows_to(const Location& location, const Location& use) const;
  /// Whether its function returns the value there, at once or through names.
  [[nodiscard]] bool is_returned(const Location& location) const;
  /// Whether Python may go on to divide the value there, at once or through names.
  /// A value that is returned or stored may be.
  [[nodiscard]] bool may_be_divided(const Location& location) const;
  /// Whether `name` stands anywhere after the statement at `location`, in the same function.
  [[nodiscard]] bool mentioned_after(const Location& location, std::string_view name) const;

 private:
  std::map<std::string, const std::string*, std::less<>> texts_;
  mutable std::map<std::string, syntax::Document, std::less<>> documents_;
};

}  // namespace shardlens
