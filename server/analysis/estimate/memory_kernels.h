#pragma once

#include <vector>

#include "server/analysis/estimate/hardware.h"
#include "server/analysis/estimate/kernel.h"
#include "server/analysis/estimate/operators.h"
#include "server/trace/trace.h"

namespace shardlens::estimate {

/// The bytes of a value that a kernel reads or writes.
struct Access {
  Id value = kNone;
  double bytes = 0;
  bool writes = false;
};

/// What an op must read and write at least. The reads come first.
std::vector<Access> accesses_of(const Trace& trace, const Op& op, Family family);

/// The kernel of an op that is bound by memory, without its launch and its host's time.
Kernel memory_kernel(const Trace& trace, const Op& op, Family family, const Hardware& hardware);

}  // namespace shardlens::estimate
