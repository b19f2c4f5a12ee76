#include "server/analysis/estimate/estimate.h"

#include <algorithm>
#include <set>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "server/analysis/estimate/allocator.h"
#include "server/analysis/evidence.h"
#include "server/analysis/wording.h"
#include "server/trace/notation.h"

namespace shardlens {
namespace {

using estimate::Work;

constexpr std::size_t kMostListed = 10;

template <class Row>
std::vector<Row> first_rows(std::vector<Row> rows) {
  rows.resize(std::min(rows.size(), kMostListed));
  return rows;
}

std::vector<std::string> find_unknown_operators(std::span<const Work> ranks) {
  std::set<std::string> names;
  for (const Work& work : ranks) {
    const Trace& trace = work.step.trace;
    for (Id op = work.step.first; op < work.step.end; ++op) {
      if (work.kernel_of(op).kind != estimate::KernelKind::kUnknown) continue;
      names.insert(operator_name(trace.calls[trace.ops[op].call]));
    }
  }
  return {names.begin(), names.end()};
}

std::vector<std::string> find_caveats(const Work& work, const Estimate& estimate) {
  const Trace& trace = work.step.trace;
  const auto ran = [&](Phase phase) {
    return std::ranges::count(trace.contexts, phase, &Context::phase) > 0;
  };
  std::vector<std::string> caveats;
  if (!work.step.uses_gpu) {
    caveats.emplace_back("the script uses no GPU, so all its tensors are taken to be on one");
  }
  if (!ran(Phase::kBackward)) caveats.emplace_back("the step has no backward pass");
  if (work.has_compiled_code) {
    caveats.emplace_back("compiled code is timed as fused, but keeps the memory of eager code");
  }
  if (estimate.reservation().retries) {
    caveats.emplace_back(
        "the allocator runs out and empties its cache in every step, which takes further time");
  }
  for (const std::string& option :
       estimate::AllocatorOptions::parse(work.step.allocator_options).ignored) {
    caveats.push_back(fmt::format("the allocator's option `{}` is not modelled", option));
  }
  return caveats;
}

void describe_highest_rank(const Work& work, std::span<const LiveTensor> held, Estimate& result) {
  const Trace& trace = work.step.trace;
  const estimate::Timeline& timeline = result.ranks.at(trace.rank).timeline;
  result.rank = trace.rank;
  for (const estimate::Span& span : timeline.spans) {
    if (span.is_collective) continue;
    result.kernel_seconds.at(static_cast<std::size_t>(work.kernel_of(span.op).kind)) += span.cost();
  }
  result.lines = first_rows(estimate::costliest_lines(trace, timeline));
  result.modules = first_rows(estimate::memory_by_module(trace, held));
  result.tensors = first_rows(estimate::largest_tensors(trace, held));
  result.caveats = find_caveats(work, result);
}

void find_fullest_rank(const Capture& capture, Estimate& result) {
  const auto& [rank, fullest] = *std::ranges::max_element(result.ranks, {}, [](const auto& entry) {
    return std::pair(!entry.second.reservation.fits, entry.second.reservation.reserved);
  });
  result.fullest_rank = rank;
  if (!fullest.reservation.fits) {
    const Trace& trace = *capture.ranks.at(rank);
    result.out_of_memory = trace.location_of(trace.ops[fullest.reservation.failing_op]);
  }
}

void find_throughput(std::span<const Work> ranks, Estimate& result) {
  if (!(result.step_seconds > 0)) return;
  for (const Work& work : ranks) {
    for (const estimate::Kernel& kernel : work.kernels) result.mfu += kernel.ideal_seconds;
  }
  result.mfu /= result.step_seconds * static_cast<double>(ranks.size());
  result.batch = estimate::global_batch(ranks.front().step);
  const double gpu_seconds = result.step_seconds * ranks.front().step.trace.world_size;
  result.samples_per_second = result.batch.samples / gpu_seconds;
  result.tokens_per_second = result.batch.tokens / gpu_seconds;
}

}  // namespace

std::shared_ptr<const Estimate> estimate_step(const Evidence& evidence) {
  const auto is_whole = [](const Trace* trace) { return estimate::has_whole_step(*trace); };
  if (evidence.ranks().empty() || !evidence.all_ranks_ended() ||
      !std::ranges::all_of(evidence.ranks(), is_whole)) {
    return nullptr;
  }
  const Hardware& hardware = evidence.settings().hardware;
  std::vector<Work> ranks;
  ranks.reserve(evidence.ranks().size());
  for (const Trace* trace : evidence.ranks()) ranks.emplace_back(*trace, hardware);
  auto timelines = estimate::play(ranks, evidence.settings());
  if (!timelines) return nullptr;

  Estimate result{.hardware = hardware};
  std::vector<std::vector<LiveTensor>> held;
  for (std::size_t index = 0; index < ranks.size(); ++index) {
    const Trace& trace = ranks[index].step.trace;
    const Memory& memory = evidence.memory(trace);
    held.push_back(tensors_at(trace, memory.peak.op));
    RankEstimate& rank = result.ranks[trace.rank] = {.timeline = std::move((*timelines)[index])};
    rank.shares = estimate::attribute(trace, rank.timeline, held.back());
    rank.reservation = estimate::reserve_memory(ranks[index], rank.timeline, hardware);
    rank.peak_memory = memory.peak.use.total();
    for (const estimate::Span& span : rank.timeline.spans) rank.exposed_seconds += span.exposed;
    result.step_seconds = std::max(result.step_seconds, rank.timeline.end);
  }
  // A rank that is done early, as the last stage of a pipeline is, waits for the next step.
  for (auto& [number, rank] : result.ranks) {
    if (std::ranges::any_of(rank.timeline.spans, &estimate::Span::is_collective)) {
      rank.exposed_seconds += result.step_seconds - rank.timeline.end;
    }
  }
  find_fullest_rank(evidence.capture(), result);
  const Work& highest = *std::ranges::max_element(ranks, {}, [&](const Work& work) {
    return result.ranks.at(work.step.trace.rank).peak_memory;
  });
  describe_highest_rank(highest, held[&highest - ranks.data()], result);
  find_throughput(ranks, result);
  result.unknown_operators = find_unknown_operators(ranks);
  return std::make_shared<const Estimate>(std::move(result));
}

std::string spell_speed(const Estimate& estimate) {
  const double exposed = estimate.ranks.at(estimate.rank).exposed_seconds;
  return fmt::format(
      "{} a step, MFU {:.0f}%{}", spell_seconds(estimate.step_seconds), 100 * estimate.mfu,
      exposed > 0 ? fmt::format(", {} of exposed communication", spell_seconds(exposed)) : "");
}

std::string spell_rate(double rate) {
  return rate >= 100 ? fmt::format("{:.0f}", rate) : fmt::format("{:.3g}", rate);
}

std::string spell_unknown_operators(const std::vector<std::string>& names) {
  return fmt::format("no cost model for `{}`: only memory traffic is counted",
                     fmt::join(names, "`, `"));
}

std::string spell_fit(const Estimate& estimate) {
  const estimate::Reservation& reservation = estimate.reservation();
  return fmt::format(
      "{}: {} reserved{} and {} for CUDA and NCCL, of {}",
      reservation.fits ? "fits" : "does not fit", spell_bytes(reservation.reserved),
      estimate.fullest_rank == 0 ? "" : fmt::format(" on rank {}", estimate.fullest_rank),
      spell_bytes(reservation.outside), spell_bytes(estimate.hardware.device.memory));
}

}  // namespace shardlens
