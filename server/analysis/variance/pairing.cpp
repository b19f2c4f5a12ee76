#include "server/analysis/variance/pairing.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <map>
#include <string>

#include "server/analysis/variance/operators.h"
#include "server/syntax/hash.h"

namespace shardlens::variance {
namespace {

using Match = Pairing::Match;
using Substitute = Pairing::Substitute;
using Key = std::uint64_t;

/// For each op, what it has in common with the same op on another rank.
std::vector<Key> keys_of(const Trace& trace) {
  std::vector<Key> frames;
  for (const Frame& frame : trace.frames) {
    const Location location = trace.location_of_range(frame.range);
    syntax::Hash hash;
    hash.add(location.file).add(frame.caller == kNone ? 0 : frames[frame.caller]);
    for (const Point point : {location.range.begin, location.range.end}) {
      hash.add(point.line).add(point.column);
    }
    frames.push_back(hash.value());
  }
  std::vector<Key> calls;
  for (const Call& call : trace.calls) {
    calls.push_back(syntax::Hash().add(call.name).value());
  }
  std::vector<Key> keys;
  keys.reserve(trace.ops.size());
  syntax::Hash hash;
  for (const Op& op : trace.ops) {
    const Context& context = trace.contexts[op.context];
    hash.clear().add(context.frame == kNone ? 0 : frames[context.frame]).add(calls[op.call]);
    keys.push_back(
        hash.add(context.phase == Phase::kBackward ? 1 : 0).add(op.compound ? 1 : 0).value());
  }
  return keys;
}

/// For each of `ours`, its position in `theirs` or kNone. After a difference both sides go on at
/// the nearest equal pair; the search for it is as long as the stretch that it skips.
std::vector<Id> align(const std::vector<Key>& ours, const std::vector<Key>& theirs) {
  std::unordered_map<Key, std::vector<std::size_t>> positions;
  std::vector<Id> partners(ours.size(), kNone);
  for (std::size_t our = 0, their = 0; our < ours.size() && their < theirs.size();) {
    if (ours[our] == theirs[their]) {
      partners[our++] = static_cast<Id>(their++);
      continue;
    }
    if (positions.empty()) {
      for (std::size_t index = their; index < theirs.size(); ++index) {
        positions[theirs[index]].push_back(index);
      }
    }
    std::pair best{ours.size(), theirs.size()};
    for (std::size_t next = our; next < ours.size() && next + their < best.first + best.second;
         ++next) {
      const std::vector<std::size_t>& places = positions[ours[next]];
      const auto place = std::ranges::lower_bound(places, their);
      if (place != places.end() && next + *place < best.first + best.second) {
        best = {next, *place};
      }
    }
    our = best.first;
    their = best.second;
  }
  return partners;
}

Match compare(const std::vector<Argument>& ours, const std::vector<Argument>& theirs) {
  if (ours.size() != theirs.size()) {
    return Match::kUnmatched;
  }
  Match match = Match::kEqual;
  for (std::size_t index = 0; index < ours.size(); ++index) {
    const Argument& our = ours[index];
    const Argument& their = theirs[index];
    // Groups and devices differ between ranks that do the same.
    if (our.kind != their.kind) {
      match = std::max(match, Match::kUnmatched);
    } else if (our.kind == Argument::Kind::kList) {
      match = std::max(match, compare(our.items, their.items));
    } else if (our.kind == Argument::Kind::kFloat) {
      const bool equal = our.real == their.real || (std::isnan(our.real) && std::isnan(their.real));
      match = equal ? match : std::max(match, Match::kOtherFloat);
    } else if (our.kind != Argument::Kind::kGroup && our.integer != their.integer) {
      match = Match::kOtherInteger;
    }
  }
  return match;
}

/// Walks the ops of two ranks together, and learns which of their values correspond.
class Matcher {
 public:
  Matcher(const Trace& subject, const Trace& peer, Pairing& pairing)
      : subject_(subject),
        peer_(peer),
        pairing_(pairing),
        theirs_(subject.values.size(), kNone),
        ours_(peer.values.size(), kNone),
        our_storages_(peer.storages.size(), kNone) {}

  void run(const std::vector<Id>& partners) {
    Id next = 0;
    for (Id op = 0; op < std::ssize(partners); ++op) {
      if (partners[op] == kNone) {
        pairing_.ops[op] = std::max(pairing_.ops[op], Match::kUnmatched);
        continue;
      }
      for (; next < partners[op]; ++next) {
        note_writes(peer_.ops[next], op);
      }
      match(op, peer_.ops[next++]);
    }
    compare_digests();
    compare_made_up_reads(partners);
  }

 private:
  void note_writes(const Op& theirs, Id before) {
    const Call& call = peer_.calls[theirs.call];
    for (const int position : call.writes) {
      const Id storage = peer_.values[peer_.inputs(theirs)[position]].storage;
      if (storage != kNone && our_storages_[storage] != kNone && !call.collective) {
        pairing_.disturbed.emplace_back(before, our_storages_[storage]);
      }
    }
  }

  void match(Id id, const Op& theirs) {
    const Op& ours = subject_.ops[id];
    const auto [verdict, fresh] = calls_.try_emplace((Key(ours.call) << 32U) | Key(theirs.call));
    if (fresh) {
      verdict->second =
          compare(subject_.calls[ours.call].arguments, peer_.calls[theirs.call].arguments);
    }
    const bool alike = ours.input_count == theirs.input_count;
    pairing_.ops[id] = std::max(pairing_.ops[id], alike ? verdict->second : Match::kUnmatched);
    for (std::uint32_t index = 0; alike && index < ours.input_count; ++index) {
      const Id our = subject_.inputs(ours)[index];
      const Id their = peer_.inputs(theirs)[index];
      if (!link(our, their)) {
        const Substitute found = substitute(our, ours_[their]);
        Substitute& known = pairing_.operands[ours.first_input + index];
        pairing_.swapped.insert(our);
        known = found.kind > known.kind ? found : known;
      }
    }
    for (std::uint32_t index = 0; index < std::min(ours.output_count, theirs.output_count);
         ++index) {
      link(subject_.outputs(ours)[index], peer_.outputs(theirs)[index]);
    }
  }

  /// False when either value already corresponds to another.
  bool link(Id our, Id their) {
    if (theirs_[our] != kNone || ours_[their] != kNone) {
      return theirs_[our] == their;
    }
    theirs_[our] = their;
    ours_[their] = our;
    const Value& mine = subject_.values[our];
    const Value& other = peer_.values[their];
    if (mine.offset != other.offset) {
      pairing_.displaced[our] = true;
    }
    if (other.storage != kNone) {
      our_storages_[other.storage] = mine.storage;
    }
    if (mine.local != kNone && other.local != kNone) {
      link(mine.local, other.local);
    }
    return true;
  }

  /// The peer used what corresponds to `instead` where we used `our`.
  [[nodiscard]] Substitute substitute(Id our, Id instead) const {
    if (instead == kNone) {
      return {};
    }
    const Value& first = subject_.values[our];
    const Value& second = subject_.values[instead];
    if (first.producer == kNone || second.producer == kNone) {
      return {};
    }
    const Call& call = subject_.calls[subject_.ops[first.producer].call];
    const Call& other = subject_.calls[subject_.ops[second.producer].call];
    if (first.storage == second.storage && first.offset != second.offset) {
      const auto rank = static_cast<int>(subject_.type_of(our).shape.size());
      return first.producer == second.producer && call.name.find("unbind") == std::string::npos
                 ? Substitute{Substitute::Kind::kOtherPiece, dim_argument(call, "dim", rank)}
                 : Substitute{Substitute::Kind::kOtherItem};
    }
    return call.name.starts_with("aten.rand") && call.name == other.name &&
                   first.producer != second.producer
               ? Substitute{Substitute::Kind::kOtherItem}
               : Substitute{};
  }

  /// The n-th digest of a value is compared with the n-th of its counterpart.
  void compare_digests() {
    std::map<std::pair<Id, bool>, std::vector<const Digest*>> theirs;
    for (const Digest& digest : peer_.digests) {
      theirs[{digest.value, digest.of_random_state}].push_back(&digest);
    }
    std::map<std::pair<Id, bool>, std::vector<std::size_t>> ours;
    for (std::size_t index = 0; index < subject_.digests.size(); ++index) {
      const Digest& digest = subject_.digests[index];
      ours[{digest.value, digest.of_random_state}].push_back(index);
    }
    for (const auto& [key, indices] : ours) {
      const std::vector<const Digest*>& others = theirs[{theirs_[key.first], key.second}];
      for (std::size_t nth = 0; nth < indices.size(); ++nth) {
        auto verdict = Pairing::Verdict::kUnknown;
        if (others.size() == indices.size()) {
          verdict = others[nth]->hash == subject_.digests[indices[nth]].hash
                        ? Pairing::Verdict::kEqual
                        : Pairing::Verdict::kDifferent;
        }
        pairing_.digests[indices[nth]] = std::max(pairing_.digests[indices[nth]], verdict);
      }
    }
  }

  void compare_made_up_reads(const std::vector<Id>& partners) {
    const auto hashes_of = [](const Trace& trace) {
      std::unordered_map<Id, std::string> hashes;
      for (const Fact& fact : trace.facts) {
        if (fact.kind == "made_up_read" && fact.op != kNone) {
          hashes[fact.op] = fact.text("hash");
        }
      }
      return hashes;
    };
    auto ours = hashes_of(subject_);
    auto theirs = hashes_of(peer_);
    for (Id op = 0; op < std::ssize(partners); ++op) {
      if ((ours.contains(op) || theirs.contains(partners[op])) && partners[op] != kNone &&
          ours[op] != theirs[partners[op]]) {
        pairing_.made_up_reads.insert(op);
      }
    }
  }

  const Trace& subject_;
  const Trace& peer_;
  Pairing& pairing_;
  std::vector<Id> theirs_;
  std::vector<Id> ours_;
  std::vector<Id> our_storages_;
  std::unordered_map<Key, Match> calls_;
};

}  // namespace

Pairing pair_ranks(const Trace& subject, std::span<const Trace* const> peers) {
  Pairing pairing;
  pairing.ops.resize(subject.ops.size());
  pairing.displaced.resize(subject.values.size());
  pairing.digests.resize(subject.digests.size(),
                         peers.empty() ? Pairing::Verdict::kUnknown : Pairing::Verdict::kEqual);
  const std::vector<Key> keys = keys_of(subject);
  for (const Trace* peer : peers) {
    Matcher(subject, *peer, pairing).run(align(keys, keys_of(*peer)));
  }
  std::ranges::sort(pairing.disturbed);
  return pairing;
}

}  // namespace shardlens::variance
