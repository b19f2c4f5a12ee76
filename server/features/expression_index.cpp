#include "server/features/expression_index.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "server/analysis/step_parts.h"
#include "server/syntax/calls.h"
#include "server/trace/nesting.h"
#include "server/trace/notation.h"

namespace shardlens {
namespace {

/// For each type, the first one that is spelled the same: strides make no difference to a reader.
std::vector<Id> first_of_same_spelling(const Trace& trace) {
  std::map<std::string, Id> first;
  std::vector<Id> result;
  for (const TensorType& type : trace.types) {
    const std::string mesh = type.is_dtensor() ? spell_mesh(trace.meshes[type.mesh]) : "";
    result.push_back(first.try_emplace(spell_type(type) + mesh, result.size()).first->second);
  }
  return result;
}

void remove_repeats(std::vector<Id>& ids) {
  std::ranges::sort(ids);
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
}

/// A run does not report what every kind of target receives, but it does report the right side.
void fill_unseen_targets(ExpressionIndex::File& file) {
  for (const syntax::Binding& binding : *file.bindings) {
    const auto value = file.expressions.find(binding.value);
    if (value == file.expressions.end()) continue;
    ExpressionRecord& target = file.expressions[binding.range];
    if (target.held.empty()) target.held = value->second.held;
  }
}

/// Fills the records of a trace's expressions.
class Summarizer {
 public:
  Summarizer(const Trace& trace, const ModuleTree& modules,
             std::vector<ExpressionIndex::File*> files)
      : trace_(trace),
        modules_(modules),
        files_(std::move(files)),
        spelling_(first_of_same_spelling(trace)),
        records_of_frames_(trace.ranges.size()) {}

  void add_sightings() {
    std::vector<Id> gradients(trace_.values.size(), kNone);
    for (const Gradient& gradient : trace_.gradients) gradients[gradient.value] = gradient.gradient;
    std::vector<Id> roles(trace_.values.size(), kNone);
    for (Id role = 0; std::cmp_less(role, trace_.roles.size()); ++role) {
      if (trace_.roles[role].kind == Role::Kind::kParameter) roles[trace_.roles[role].value] = role;
    }
    std::map<Id, const Fact*> spmd_types;
    for (const Fact& fact : trace_.facts) {
      if (fact.kind == "spmd_type") spmd_types[static_cast<Id>(fact.number("value"))] = &fact;
    }
    ShardSources sources(trace_);
    for (const Sighting& sighting : trace_.sightings) {
      const bool is_value = sighting.subject == Sighting::Subject::kValue;
      const Id gradient = is_value ? gradients[sighting.id] : kNone;
      const ShardSource source =
          is_value ? sources.at(sighting.id, sighting.before) : ShardSource{};
      HeldInstances& held = instances_for(sighting, source, gradient);
      held.sources_differ |= source.range != held.source.range;
      if (held.gradient == kNone) held.gradient = gradient;
      if (sighting.subject == Sighting::Subject::kModule) held.modules.push_back(sighting.id);
      if (is_value && roles[sighting.id] != kNone) held.roles.push_back(roles[sighting.id]);
      if (is_value && !trace_.type_of(sighting.id).is_dtensor()) {
        held.sightings.push_back(static_cast<Id>(&sighting - trace_.sightings.data()));
        const auto typed = spmd_types.find(sighting.id);
        if (typed != spmd_types.end()) held.spmd_type = typed->second->text("text");
      }
      if (trace_.contexts[sighting.context].recompute && held.count > 0) continue;
      held.contexts.push_back(sighting.context);
      ++held.count;
    }
    for (ExpressionIndex::File* file : files_) {
      for (auto& [range, record] : file->expressions) {
        for (HeldInstances& held : record.held) {
          remove_repeats(held.contexts);
          remove_repeats(held.modules);
          remove_repeats(held.roles);
        }
      }
    }
  }

  void add_ops() {
    std::vector<bool> context_seen(trace_.contexts.size());
    const StepParts parts(trace_);
    for (Id id = 0; std::cmp_less(id, trace_.ops.size()); ++id) {
      const Op& op = trace_.ops[id];
      const bool is_collective =
          trace_.calls[op.call].collective && parts.part_of(id) != StepParts::Part::kWarmUp;
      if (context_seen[op.context] && !is_collective) continue;
      context_seen[op.context] = true;
      const std::vector<ExpressionRecord*> records =
          records_of_stack(trace_.contexts[op.context].frame);
      for (ExpressionRecord* record : records) {
        if (record->first_op == kNone || (is_setup(record->first_op) && !is_setup(id))) {
          record->first_op = id;
        }
        if (is_collective) add_collective(id, *record, record == records.front());
      }
    }
  }

 private:
  /// Range, subject, label, kind of thing, the type of its source, and whether it is that shard.
  using HeldKey = std::tuple<Id, Sighting::Subject, std::string_view, Id, Id, bool>;

  [[nodiscard]] Id spelling_of(Id value) const { return spelling_[trace_.values[value].type]; }

  [[nodiscard]] bool is_setup(Id op) const {
    return trace_.contexts[trace_.ops[op].context].phase == Phase::kSetup;
  }

  HeldInstances& instances_for(const Sighting& sighting, ShardSource source, Id gradient) {
    Id kind = sighting.id;
    if (sighting.subject == Sighting::Subject::kValue) kind = spelling_of(sighting.id);
    if (sighting.subject == Sighting::Subject::kModule) kind = modules_[sighting.id].likeness;
    const Id source_type = source.dtensor == kNone ? kNone : spelling_of(source.dtensor);
    const SourceRange& where = trace_.ranges[sighting.range];
    std::vector<HeldInstances>& all = files_[where.file]->expressions[where.range].held;
    std::vector<std::size_t>& alike = positions_[{sighting.range, sighting.subject, sighting.label,
                                                  kind, source_type, source.is_shard}];
    // A run without a gradient, as in evaluation, contradicts none.
    for (const std::size_t position : alike) {
      const Id known = all[position].gradient;
      if (known == kNone || gradient == kNone || spelling_of(known) == spelling_of(gradient)) {
        return all[position];
      }
    }
    alike.push_back(all.size());
    all.push_back({.subject = sighting.subject,
                   .label = sighting.label,
                   .id = sighting.id,
                   .source = source});
    return all.back();
  }

  /// The expression that a frame evaluates, then the targets whose right side holds it.
  const std::vector<ExpressionRecord*>& records_of_frame(const Frame& frame) {
    std::vector<ExpressionRecord*>& records = records_of_frames_[frame.range];
    if (!records.empty()) return records;
    const SourceRange& where = trace_.ranges[frame.range];
    ExpressionIndex::File& file = *files_[where.file];
    // Python starts the range of a call in a method chain at the method's line.
    const auto call = syntax::call_at(file.document, where.range);
    records.push_back(&file.expressions[call ? call->range : where.range]);
    for (const syntax::Binding& binding : *file.bindings) {
      if (binding.value.contains(where.range)) records.push_back(&file.expressions[binding.range]);
    }
    return records;
  }

  /// The innermost first; each once, also under recursion.
  std::vector<ExpressionRecord*> records_of_stack(Id frame) {
    std::vector<ExpressionRecord*> records;
    for (; frame != kNone; frame = trace_.frames[frame].caller) {
      if (trace_.frames[frame].range == kNone) continue;
      for (ExpressionRecord* record : records_of_frame(trace_.frames[frame])) {
        if (std::ranges::find(records, record) == records.end()) records.push_back(record);
      }
    }
    return records;
  }

  void add_collective(Id op, ExpressionRecord& record, bool direct) {
    const Collective& collective = *trace_.calls[trace_.ops[op].call].collective;
    const Context& context = trace_.contexts[trace_.ops[op].context];
    const bool implicit = is_implicit(trace_, trace_.ops[op]);
    const auto [place, is_new] = collective_positions_.try_emplace(
        {&record, context.phase, collective.kind, collective.group, collective.bytes, implicit,
         context.recompute, context.agent},
        record.collectives.size());
    if (is_new) record.collectives.push_back({.first_op = op, .implicit = implicit});
    ++record.collectives[place->second].count;
    record.collectives[place->second].direct |= direct;
  }

  const Trace& trace_;
  const ModuleTree& modules_;
  std::vector<ExpressionIndex::File*> files_;  ///< By id.
  std::vector<Id> spelling_;
  std::vector<std::vector<ExpressionRecord*>> records_of_frames_;  ///< By range.
  std::map<HeldKey, std::vector<std::size_t>> positions_;
  std::map<std::tuple<const ExpressionRecord*, Phase, CollectiveKind, Id, std::int64_t, bool, bool,
                      std::string_view>,
           std::size_t>
      collective_positions_;
};

}  // namespace

ExpressionIndex::ExpressionIndex(std::shared_ptr<const Trace> trace, const ExpressionIndex* earlier)
    : trace_(std::move(trace)), modules_(*trace_) {
  std::vector<File*> files;
  for (const SourceFile& source : trace_->files) {
    const File* known = earlier != nullptr ? earlier->file(source.path) : nullptr;
    const bool is_same = known != nullptr && known->document.text() == source.text;
    File file{is_same ? known->document : syntax::Document(source.text)};
    file.bindings =
        is_same
            ? known->bindings
            : std::make_shared<const std::vector<syntax::Binding>>(syntax::bindings(file.document));
    files.push_back(&files_.try_emplace(source.path, std::move(file)).first->second);
  }
  Summarizer summarizer(*trace_, modules_, std::move(files));
  summarizer.add_sightings();
  for (auto& [path, file] : files_) fill_unseen_targets(file);
  summarizer.add_ops();
}

const ExpressionIndex::File* ExpressionIndex::file(std::string_view path) const {
  const auto found = files_.find(path);
  return found == files_.end() ? nullptr : &found->second;
}

}  // namespace shardlens
