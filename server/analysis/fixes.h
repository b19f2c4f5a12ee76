#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "server/analysis/diagnostic.h"
#include "server/analysis/sources.h"
#include "server/trace/tensor_type.h"

/// The edits that quick fixes are made of. Each gives nothing when the code has not the expected
/// form: a fix that is not sure to be right is not offered.
namespace shardlens {

/// "[Shard(0), Partial()]" as `file` can write it; adds to `fix` the import that this needs.
std::optional<std::string> spell_placement_list(const Sources& sources, const std::string& file,
                                                std::span<const Placement> placements, Fix& fix);

/// Passes `value` as `keyword`, the only parameter of `call`, in place of what was passed.
TextEdit set_only_argument(const std::string& file, const syntax::CallSite& call,
                           std::string_view keyword, std::string_view value);

/// Appends `.method(...)` to an expression, in parentheses if it needs them.
std::optional<TextEdit> call_on(const Sources& sources, const Location& expression,
                                std::string_view method_call);

/// Puts a statement on a line of its own before that of `later`, if that and the statement of
/// `earlier` stand in one block, in this order.
std::optional<TextEdit> insert_between(const Sources& sources, const Location& earlier,
                                       const Location& later, std::string_view statement);

}  // namespace shardlens
