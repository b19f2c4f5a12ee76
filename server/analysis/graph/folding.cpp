#include "server/analysis/graph/folding.h"

#include <span>
#include <string>
#include <unordered_map>
#include <utility>

namespace shardlens::graph {
namespace {

class Folding {
 public:
  std::vector<Section> fold(std::vector<Section> siblings) {
    std::vector<Section> folded;
    for (std::span<Section> rest = siblings; !rest.empty();) {
      Section& next = rest.front();
      if (next.kind == Section::Kind::kPhase) {
        phase_ = next.name;
      }
      const std::span<Section> run = leading_repeats(rest);
      if (run.empty()) {
        next.children = fold(std::move(next.children));
        originals_.try_emplace(next.kin, Original{next.name, phase_});
      }
      folded.push_back(run.empty() ? std::move(next) : merge(run));
      rest = rest.subspan(run.empty() ? 1 : run.size());
    }
    return folded;
  }

 private:
  struct Original {
    std::string name;
    std::string phase;
  };

  /// It never ends in machinery, so machinery alone is no run.
  [[nodiscard]] std::span<Section> leading_repeats(std::span<Section> sections) const {
    std::size_t length = 0;
    for (std::size_t index = 0; index < sections.size(); ++index) {
      const Section& section = sections[index];
      if (!originals_.contains(section.kin) ||
          (index > 0 && sections[index - 1].end != section.begin) ||
          (length > 0 && !section.is_machinery && section.kin != sections[length - 1].kin)) {
        break;
      }
      length = section.is_machinery ? length : index + 1;
    }
    return sections.first(length);
  }

  [[nodiscard]] Section merge(std::span<const Section> run) const {
    const Section& last = run.back();
    const Section* first = &last;
    bool has_machinery = false;
    for (const Section& section : run) {
      has_machinery |= section.is_machinery;
      first = first == &last && !section.is_machinery ? &section : first;
    }
    const Original& original = originals_.at(last.kin);
    std::string same_as = original.name;
    if (last.kind != Section::Kind::kPhase && original.phase != phase_) {
      same_as = (original.name == first->name ? "in " : same_as + " in ") + original.phase;
    } else if (original.name == first->name) {
      same_as = "above";
    }
    return {.kind = last.kind,
            .id = first->id,
            .name = first == &last ? last.name : first->name + " to " + last.name,
            .begin = run.front().begin,
            .end = last.end,
            .kin = last.kin,
            .same_as = same_as + (has_machinery ? ", with the prefetching between them" : "")};
  }

  std::string phase_;
  std::unordered_map<Id, Original> originals_;  ///< By kin.
};

}  // namespace

std::vector<Section> fold_repeats(std::vector<Section> phases) {
  return Folding().fold(std::move(phases));
}

}  // namespace shardlens::graph
