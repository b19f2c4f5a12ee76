#pragma once

#include <string>
#include <vector>

#include <fmt/format.h>

#include "server/features/graph/graph_document.h"
#include "tests/support/trace_builder.h"

namespace shardlens::testing {

/// One training step of a stack of row-parallel layers.
struct Stack : TraceBuilder {
  static constexpr const char* kFile = "/project/model.py";

  explicit Stack(int rank = 0) : TraceBuilder(rank, 2) {
    file(kFile,
         "def forward(self, x):\n"
         "    partial = x @ self.weight\n"
         "    return partial.redistribute(placements=[Shard(1)])\n"
         "loss = model(x).sum()\n");
    tp = mesh({{"tp", 2}});
    root = module("", "Model");
    list = module("blocks", "ModuleList", root);
    x = role(dtensor("f32[8, 4]", tp, "S(1)"), Role::Kind::kInput, "x");
  }

  struct Layer {
    Id module = kNone;
    Id weight = kNone;
    Id input = kNone;
  };

  Id tp = kNone;
  Id root = kNone;
  Id list = kNone;
  Id x = kNone;
  std::vector<Layer> layers;

  void add_layers(int count) {
    for (; count > 0; --count) {
      const std::string path = fmt::format("blocks.{}", layers.size());
      const Id block = module(path, "Block", list);
      trace.modules[block].forward = range("def forward(self, x):");
      const Id weight = dtensor("f32[4, 4]", tp, "S(0)");
      layers.push_back({block, role(weight, Role::Kind::kParameter, path + ".weight")});
    }
  }

  void forward(Layer& layer) {
    context = {.module = layer.module, .region = context.region, .phase = Phase::kForward};
    layer.input = x;
    at("x @ self.weight");
    const Id partial = dtensor_op("aten.mm.default", {x, layer.weight}, "f32[8, 4]", "P(sum)");
    seen("partial", partial);
    at("partial.redistribute(placements=[Shard(1)])");
    x = redistribute(partial, "S(1)");
  }

  /// From the loss to every weight's gradient.
  void backward() {
    context = {.phase = Phase::kForward};
    at("model(x).sum()");
    const Id loss =
        role(dtensor_op("aten.sum.default", {x}, "f32[]", "P(sum)"), Role::Kind::kLoss, "loss");
    const Id seed = role(dtensor("f32[]", tp, "R"), Role::Kind::kTangent, "tangent");
    gradient(loss, seed);
    context.phase = Phase::kBackward;
    Id flowing = dtensor_op("aten.expand.default", {seed}, "f32[8, 4]", "S(1)");
    for (auto layer = layers.rbegin(); layer != layers.rend(); ++layer) {
      context.module = layer->module;
      at("partial.redistribute(placements=[Shard(1)])");
      flowing = redistribute(flowing, "R");
      at("x @ self.weight");
      role(dtensor_op("aten.mm.default", {layer->input, flowing}, "f32[4, 4]", "S(0)"),
           Role::Kind::kGradient, trace.modules[layer->module].path + ".weight");
      flowing = dtensor_op("aten.mm.default", {flowing, layer->weight}, "f32[8, 4]", "S(1)");
    }
    gradient(layers.front().input, flowing);
  }

  void step() {
    for (Layer& layer : layers) {
      forward(layer);
    }
    backward();
  }

  [[nodiscard]] Capture capture() const {
    return {.target = "model", .world_size = 2, .ranks = {{trace.rank, build()}}};
  }

  [[nodiscard]] GraphDocument document(GraphOptions options = {}) const {
    options.rank = trace.rank;
    return print_graph(view_graph(capture(), options));
  }
};

/// The start of `snippet` in a document, after `skip` earlier lines that hold it.
inline Point point_of(const GraphDocument& document, std::string_view snippet, int skip = 0) {
  for (std::size_t index = 0; index < document.lines.size(); ++index) {
    const std::size_t column = document.lines[index].text.find(snippet);
    if (column != std::string::npos && skip-- == 0) {
      return {static_cast<int>(index) + 1, static_cast<int>(column)};
    }
  }
  throw std::invalid_argument(fmt::format("no `{}` in\n{}", snippet, document.text()));
}

}  // namespace shardlens::testing
