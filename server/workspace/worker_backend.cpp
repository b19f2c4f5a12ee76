#include "server/workspace/worker_backend.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include <nlohmann/json.hpp>

#include "server/analysis/validation/report.h"
#include "server/trace/reader.h"

namespace shardlens::validation {

using nlohmann::json;

// What the worker is told. nlohmann finds these by their arguments' namespace.

void to_json(json& out, const Axis& axis) {
  const json order =
      std::isfinite(axis.order) ? json(axis.order) : json(std::to_string(axis.order));
  out = json::array({axis.kind, axis.size, axis.dim, axis.split_factor, axis.reduce, order});
}

void to_json(json& out, const Numbers& numbers) {
  if (numbers.kind == Numbers::Kind::kKept) {
    out = {{"batch", numbers.batch}, {"index", numbers.index}};
  } else if (numbers.kind == Numbers::Kind::kAssembled) {
    out = {{"parts", numbers.parts}, {"axes", numbers.axes}};
  } else if (numbers.kind == Numbers::Kind::kOrdered) {
    out = {{"parts", numbers.parts}, {"keys", numbers.keys}, {"length", numbers.shape.at(0)}};
  } else {
    out = {{"parts", numbers.parts}, {"weights", numbers.weights}};
  }
}

void to_json(json& out, const GivenResult& given) {
  out = {{"operation", given.operation},
         {"frame", given.frame},
         {"occurrence", given.occurrence},
         {"output", given.output},
         {"numbers", given.numbers}};
}

void to_json(json& out, const GivenMemory& given) {
  out = {{"before", given.before},
         {"storage", given.storage},
         {"offset", given.offset},
         {"strides", given.strides},
         {"numbers", given.numbers}};
}

void to_json(json& out, const ReferenceCall& call) {
  out = {{"members", call.members}, {"inputs", call.inputs}};
}

// What it answers.

namespace {

/// An infinity or a NaN comes as a text.
double read_real(const json& number) {
  return number.is_string() ? std::stod(number.get<std::string>()) : number.get<double>();
}

Numbers read_kept(const json& shown) {
  return {.shape = shown.at("shape").get<Shape>(), .batch = shown.at("batch")};
}

}  // namespace

void from_json(const json& in, Moment& moment) { moment = {in.at(0), in.at(1)}; }
void from_json(const json& in, OpRange& ops) { ops = {in.at(0), in.at(1)}; }

void from_json(const json& in, Witness& witness) {
  witness = {in.at(0).get<Moment>(), in.at(1), read_real(in.at(2))};
}

void from_json(const json& in, Magnitude& magnitude) {
  magnitude = {read_real(in.at(0)), read_real(in.at(1))};
}

void from_json(const json& in, ReferenceValue& value) {
  value = {in.at("moment").get<Moment>(), read_kept(in)};
}

void from_json(const json& in, TopLevelModule::Averaging& averaging) {
  in.at(0).get_to(averaging.ranks);
  averaging.divisor = read_real(in.at(1));
}

void from_json(const json& in, ModuleCall& call) {
  in.at("context").get_to(call.context);
  in.at("ops").get_to(call.ops);
  in.at("members").get_to(call.members);
  in.at("inputs").get_to(call.inputs);
  in.at("outputs").get_to(call.outputs);
  for (const auto& [key, table] : {std::pair("tangents", &call.tangents),
                                   std::pair("input_gradients", &call.input_gradients)}) {
    for (const json& gradient : in.at(key)) {
      (*table)[gradient.at(0).get<int>()].push_back(gradient.at(1).get<Moment>());
    }
  }
}

void from_json(const json& in, Update& update) {
  update = {in.at("context"), in.at("settings"), std::nullopt, in.at("result").get<Moment>()};
  if (!in.at("gradient").is_null()) update.gradient = in.at("gradient").get<Moment>();
}

void from_json(const json& in, Parameter& parameter) {
  using enum Parameter::Kind;
  const std::map<std::string, Parameter::Kind> kinds = {
      {"held", kHeld}, {"trainable", kTrainable}, {"fixed", kFixed}};
  parameter = {kinds.at(in.at("kind").get<std::string>()), in.at("name"),
               in.at("initial").get<Moment>(), in.at("updates").get<std::vector<Update>>()};
}

void from_json(const json& in, TopLevelModule& module) {
  in.at("class_name").get_to(module.class_name);
  in.at("modules").get_to(module.modules);
  in.at("averaged").get_to(module.averaged);
  in.at("calls").get_to(module.calls);
  in.at("gradients").get_to(module.gradients);
  in.at("final_gradients").get_to(module.final_gradients);
  in.at("takes_objects").get_to(module.takes_objects);
  in.at("in_autograd_grad").get_to(module.in_autograd_grad);
  in.at("has_other_paths").get_to(module.has_other_paths);
  in.at("has_gradient_hooks").get_to(module.has_gradient_hooks);
}

/// All but its trace.
void from_json(const json& in, Recording& recording) {
  in.at("ops").get_to(recording.ops);
  in.at("program").get_to(recording.program);
  in.at("mesh_ranks").get_to(recording.mesh_ranks);
  for (const auto& [text, order] : in.at("norm_orders").items()) {
    recording.norm_orders[text] = read_real(order);
  }
  in.at("masks").get_to(recording.masks);
  in.at("object_arguments").get_to(recording.object_arguments);
  in.at("none_results").get_to(recording.none_results);
  in.at("handled_ops").get_to(recording.handled_ops);
  in.at("parallelizing").get_to(recording.parallelizing);
  in.at("on_gpu").get_to(recording.on_gpu);
  in.at("allows_tf32").get_to(recording.allows_tf32);
  in.at("dropouts").get_to(recording.dropouts);
  in.at("derailed").get_to(recording.derailed);
  in.at("got_made_up").get_to(recording.got_made_up);
  in.value("witnesses", json::array()).get_to(recording.witnesses);
  recording.is_shrunk = in.value("is_shrunk", false);
  in.value("parameters", json::array()).get_to(recording.parameters);
  in.value("modules", json::array()).get_to(recording.modules);
  in.value("gradients", json::array()).get_to(recording.gradients);
}

void from_json(const json& in, Comparison& comparison) {
  comparison = {in.at(0).get<Comparison::Outcome>(),
                read_real(in.at(1)),
                read_real(in.at(2)),
                in.at(3).get<Shape>(),
                read_real(in.at(4)),
                read_real(in.at(5)),
                read_real(in.at(6))};
}

void from_json(const json& in, Measurement& measurement) {
  measurement.replicated_values = in.at(0);
  measurement.replica_error = read_real(in.at(1));
  if (const json& unequal = in.at(2); !unequal.is_null()) {
    measurement.unequal = Measurement::UnequalReplicas{unequal.at(0), unequal.at(1), unequal.at(2),
                                                       unequal.at(3).get<Comparison>()};
  }
  if (!in.at(3).is_null()) measurement.result = in.at(3).get<Comparison>();
  measurement.operand = in.at(4);
  in.at(5).get_to(measurement.obstacle);
  in.at(6).get_to(measurement.refusal);
}

void from_json(const json& in, Exported::Result& result) {
  result = {in.at("name"), in.at("is_gradient"), read_kept(in)};
}

void from_json(const json& in, Exported::Graph& graph) {
  using enum Exported::Graph::Kind;
  const std::map<std::string, Exported::Graph::Kind> kinds = {
      {"joint", kJoint}, {"after_pass", kAfterPass}, {"partitioned", kPartitioned}};
  graph.kind = kinds.at(in.at("kind").get<std::string>());
  in.at("program").get_to(graph.program);
  in.at("ops").get_to(graph.ops);
  in.at("results").get_to(graph.results);
}

namespace {

/// Probes are numbered, the kept ones first, and each list of axes is sent once.
json spell_execution(const Execution& execution) {
  json probes = json::array();
  const auto number = [&probes](const Probe& probe) {
    probes.push_back({probe.program, probe.before, probe.value, probe.mask});
    return probes.size() - 1;
  };
  std::ranges::for_each(execution.kept, number);
  std::vector<std::vector<Axis>> axes;
  const auto spell_operands = [&](const std::vector<Check::Operand>& operands) {
    json spelled = json::array();
    for (const Check::Operand& operand : operands) {
      auto known = std::ranges::find(axes, operand.axes);
      if (known == axes.end()) known = axes.insert(known, operand.axes);
      std::vector<std::size_t> numbers;
      std::ranges::transform(operand.probes, std::back_inserter(numbers), number);
      spelled.push_back({known - axes.begin(), numbers, operand.source, operand.declared});
    }
    return spelled;
  };
  json checks = json::array();
  for (const Check& check : execution.checks) {
    checks.push_back({check.program, check.call, spell_operands(check.inputs),
                      spell_operands(check.outputs), check.epsilon});
  }
  constexpr std::array kModes = {"plain", "disturbed", "cuda_graph"};
  return {{"programs", execution.programs},
          {"mode", kModes.at(static_cast<std::size_t>(execution.mode))},
          {"probes", std::move(probes)},
          {"kept", execution.kept.size()},
          {"axes", axes},
          {"checks", std::move(checks)}};
}

class WorkerBackend final : public Backend {
 public:
  explicit WorkerBackend(std::function<json(json)> ask) : ask_(std::move(ask)) {}

  void progress(const std::string& message, double fraction) override {
    ask("progress", {{"message", message}, {"fraction", fraction}});
  }

  Run record(RunKind kind, int world_size, const Given& given) override {
    constexpr std::array kKinds = {"plain", "with_dropout", "exported", "alone"};
    const json answer = ask("record", {{"kind", kKinds.at(static_cast<std::size_t>(kind))},
                                       {"world_size", world_size},
                                       {"results", given.results},
                                       {"memories", given.memories}});
    Run run;
    for (const json& rank : answer) {
      run.push_back(read_recording(rank, rank.at("program")));
    }
    return run;
  }

  void end_runs() override {
    ask("end_runs", json::object());
    readers_.clear();
  }

  Executed execute(const Execution& execution) override {
    const json answer = ask("execute", spell_execution(execution));
    return {answer.at("batch"), answer.at("measurements").get<std::vector<Measurement>>(),
            answer.at("operations"), answer.at("peak_bytes")};
  }

  void release(int batch) override { ask("release", {{"batch", batch}}); }

  Comparison compare(const Numbers& found, const Numbers& expected, Precision precision,
                     const std::vector<Numbers>& disturbed) override {
    return ask("compare", {{"found", found},
                           {"expected", expected},
                           {"epsilon", precision.epsilon},
                           {"terms", precision.terms},
                           {"disturbed", disturbed}});
  }

  double tolerance(Precision precision) override {
    return ask("tolerance", {{"epsilon", precision.epsilon}, {"terms", precision.terms}});
  }

  bool replicas_agree(const Numbers& assembled) override {
    return ask("replicas_agree", {{"assembled", assembled}});
  }

  std::vector<int> first_equals(const std::vector<Numbers>& tensors) override {
    return ask("first_equals", {{"tensors", tensors}});
  }

  std::vector<Magnitude> magnitudes(const std::vector<Numbers>& tensors) override {
    return ask("magnitudes", {{"tensors", tensors}});
  }

  std::vector<std::vector<ReferenceValue>> reference_forward(
      int program, int module, ReferenceKind kind,
      const std::vector<ReferenceCall>& calls) override {
    return ask("reference_forward",
               {{"program", program}, {"module", module}, {"kind", spell(kind)}, {"calls", calls}});
  }

  ReferenceGradients reference_backward(
      int program, const std::vector<std::map<int, Numbers>>& tangents) override {
    const json answer = ask("reference_backward", {{"program", program}, {"tangents", tangents}});
    return {answer.at("gradients").get<Named<ReferenceValue>>(),
            read_recording(answer.at("recording"), program)};
  }

  Exported exported(int program) override {
    const json answer = ask("exported", {{"program", program}});
    return {answer.at("frame"), answer.at("results").get<std::vector<Exported::Result>>(),
            answer.at("graphs").get<std::vector<Exported::Graph>>()};
  }

 private:
  json ask(const char* name, json arguments) {
    arguments["question"] = name;
    json answer = ask_(std::move(arguments));
    if (answer.contains("incomparable")) {
      throw Incomparable(answer["incomparable"].get<std::string>());
    }
    return std::move(answer.at("value"));
  }

  /// A reference's records continue the trace of the process that ran it: that of `first_program`.
  Recording read_recording(const json& fields, int first_program) {
    TraceReader& reader = readers_[first_program];
    reader.add_all(json::parse(fields.at("records").get_ref<const std::string&>()));
    auto recording = fields.get<Recording>();
    recording.trace = reader.snapshot();
    return recording;
  }

  std::function<json(json)> ask_;
  std::map<int, TraceReader> readers_;
};

}  // namespace

}  // namespace shardlens::validation

namespace shardlens {

std::unique_ptr<validation::Backend> worker_backend(
    std::function<nlohmann::json(nlohmann::json)> ask) {
  return std::make_unique<validation::WorkerBackend>(std::move(ask));
}

}  // namespace shardlens
