// The backend's entry points. They are operators, so that no Python header is needed to build them.
// Each takes one message; `shardlens/jobs/validate/backend/native.py` writes those and names the
// answers' fields.

#include <cstdlib>
#include <optional>
#include <utility>
#include <vector>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include <ATen/core/grad_mode.h>
#include <torch/library.h>

#include "backend/checks.h"
#include "backend/schedule.h"

namespace shardlens::backend {
namespace {

c10::IValue tuple(std::vector<c10::IValue> items) {
  return c10::ivalue::Tuple::create(std::move(items));
}

c10::IValue answer(const Comparison& comparison) {
  return tuple({static_cast<std::int64_t>(comparison.outcome), comparison.error,
                comparison.tolerance, comparison.index, comparison.found, comparison.expected,
                comparison.factor});
}

c10::IValue answer(const std::optional<UnequalReplicas>& unequal) {
  if (!unequal) return {};
  return tuple({unequal->axis, unequal->piece, unequal->first, answer(unequal->comparison)});
}

c10::IValue answer(const std::vector<Measurement>& measurements) {
  std::vector<c10::IValue> items;
  for (const Measurement& measurement : measurements) {
    items.push_back(tuple(
        {measurement.replicated_values, measurement.replica_error, answer(measurement.unequal),
         measurement.result ? answer(*measurement.result) : c10::IValue(), measurement.operand,
         static_cast<std::int64_t>(measurement.obstacle), measurement.refusal}));
  }
  return tuple(std::move(items));
}

c10::IValue serve_execute(Message& message) {
  const std::vector<Program> programs = message.list(read_program);
  std::vector<Check> planned = message.list(read_check);
  const std::vector<Probe> kept = message.integers();
  const Devices devices = read_devices(message);
  const bool process_groups = message.flag();
  const bool noisy = message.flag();

  Checks checks(std::move(planned), kept, devices);
  std::vector<Interpreter> ranks;
  ranks.reserve(programs.size());
  for (const Program& program : programs) ranks.emplace_back(program, devices, checks, noisy);
  if (process_groups) {
    run_with_process_groups(ranks.at(0));
  } else {
    run_in_lockstep(ranks);
  }

#ifdef __GLIBC__
  // The checks' copies are several times the model, and the process lives until the validation
  // ends.
  malloc_trim(0);
#endif

  std::vector<c10::IValue> values;
  for (const Probe probe : kept) values.emplace_back(checks.value(probe));
  std::vector<std::int64_t> peaks;
  for (const Interpreter& rank : ranks) peaks.push_back(rank.peak_bytes());
  return tuple({tuple(std::move(values)), answer(checks.measurements()), peaks});
}

c10::IValue serve_measure(Message& message) {
  std::vector<Check> planned = message.list(read_check);
  Checks checks(std::move(planned), {}, read_devices(message));
  for (const Probe probe : message.integers()) checks.post(probe, message.tensor());
  return answer(checks.measurements());
}

c10::IValue serve_assemble(Message& message) {
  const std::vector<Axis> axes = message.list(read_axis);
  const Assembled assembled = assemble(axes, message.tensors());
  return tuple({assembled.value, !assembled.unequal});
}

c10::IValue serve_compare(Message& message) {
  const at::Tensor found = message.tensor();
  const at::Tensor expected = message.tensor();
  const Precision precision{message.real(), message.integer()};
  return answer(compare(found, expected, precision, message.tensors()));
}

template <c10::IValue (*Serve)(Message&)>
void boxed(const c10::OperatorHandle& /*op*/, std::vector<c10::IValue>* stack) {
  const c10::AutoGradMode no_gradients(false);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto arguments = stack->end() - 3;
  std::vector<std::string> texts;
  for (const c10::IValue& text : arguments[1].toListRef()) texts.push_back(text.toStringRef());
  Message message(arguments[0].toTensor(), std::move(texts), arguments[2].toTensorVector());
  stack->erase(arguments, stack->end());
  stack->push_back(Serve(message));
}

template <c10::IValue (*Serve)(Message&)>
void define(torch::Library& library, const std::string& name) {
  library.def((name + "(Tensor words, str[] texts, Tensor[] tensors) -> Any").c_str(),
              torch::CppFunction::makeFromBoxedFunction<&boxed<Serve>>());
}

}  // namespace

TORCH_LIBRARY(shardlens, library) {
  define<serve_execute>(library, "execute");
  define<serve_measure>(library, "measure");
  define<serve_assemble>(library, "assemble");
  define<serve_compare>(library, "compare");
}

}  // namespace shardlens::backend
