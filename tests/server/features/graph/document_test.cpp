#include <catch2/catch.hpp>

#include "tests/server/features/graph/stack.h"

namespace shardlens {
namespace {

using Catch::Matchers::Contains;
using testing::Stack;

TEST_CASE_METHOD(Stack, "a step is printed by module and source line, with its layers folded") {
  add_layers(4);
  step();
  CHECK("\n" + document().text() == R"(
# joint graph of model, rank 0 of 2, DTensor level
# source: recorded, as the script ran eagerly
# mesh: (tp=2)
# total: 22 nodes, 8 collectives, 1 KiB
#   forward on tp: 4 reduce_scatter (512 B)
#   backward on tp: 4 all_gather (512 B)

inputs:  # 6 tensors
  parameter blocks.{0..3}.weight: DTensor(f32[4, 4], S(0))
  input x: DTensor(f32[8, 4], S(1))
  tangent loss.grad: DTensor(f32[], R)

forward:  # 9 nodes, 4 collectives, 512 B
  Model:  # 8 nodes, 4 collectives, 512 B
    blocks.0 (Block):  # 2 nodes, 1 collective, 128 B
      # model.py:2  partial = x @ self.weight
      partial: DTensor(f32[8, 4], P(sum)) = aten.mm(x, blocks.0.weight)
      # model.py:3  return partial.redistribute(placements=[Shard(1)])
      redistribute: DTensor(f32[8, 4], S(1)) = redistribute(partial)  # P(sum) -> S(1) on tp; reduce_scatter(sum) on tp, 128 B
    blocks.1 to blocks.3 (Block): same as blocks.0  # 6 nodes, 3 collectives, 384 B
  # model.py:4  loss = model(x).sum()
  loss: DTensor(f32[], P(sum)) = aten.sum(blocks.3.redistribute)

saved for backward:  # 3 tensors, 192 B on this rank
  blocks.{0..2}.redistribute: DTensor(f32[8, 4], S(1))  # 64 B each

backward:  # 13 nodes, 4 collectives, 512 B
  # model.py:4  loss = model(x).sum()
  expand: DTensor(f32[8, 4], S(1)) = aten.expand(loss.grad)
  Model:  # 12 nodes, 4 collectives, 512 B
    blocks.3 (Block):  # 3 nodes, 1 collective, 128 B
      # model.py:3  return partial.redistribute(placements=[Shard(1)])
      redistribute_1: DTensor(f32[8, 4], R) = redistribute(expand)  # S(1) -> R on tp; all_gather on tp, 128 B
      # model.py:2  partial = x @ self.weight
      blocks.3.weight.grad: DTensor(f32[4, 4], S(0)) = aten.mm(blocks.2.redistribute, redistribute_1)
      mm: DTensor(f32[8, 4], S(1)) = aten.mm(redistribute_1, blocks.3.weight)
    blocks.2 to blocks.0 (Block): same as blocks.3  # 9 nodes, 3 collectives, 384 B

outputs:  # 6 tensors
  loss loss: DTensor(f32[], P(sum))
  gradient blocks.{3..0}.weight.grad: DTensor(f32[4, 4], S(0))
  gradient x.grad: DTensor(f32[8, 4], S(1))
)");
}

TEST_CASE_METHOD(Stack, "the local level has shards, their placements and the collectives") {
  add_layers(1);
  step();
  const std::string text = document({.level = graph::Level::kLocal}).text();
  CHECK_THAT(text, Contains("parameter blocks.0.weight: f32[2, 4] {S(0) on tp}\n"));
  CHECK_THAT(text, Contains("reduce_scatter: f32[8, 2] {S(1) on tp} = "
                            "reduce_scatter(partial, on=tp, op=sum)  # 128 B\n"));
}

TEST_CASE_METHOD(Stack, "each part has its own nodes, and what is saved between them") {
  add_layers(2);
  step();
  const GraphDocument first = document({.part = graph::Part::kForward});
  const GraphDocument second = document({.part = graph::Part::kBackward});
  const auto names = [](const GraphDocument& part) {
    std::vector<std::string> found;
    for (const GraphSection& section : part.sections) found.push_back(section.name);
    return fmt::format("{}", fmt::join(found, ", "));
  };
  CHECK(names(first) == "inputs, forward, saved for backward, outputs");
  CHECK(names(second) == "inputs, saved for backward, backward, outputs");
  CHECK_THAT(first.text(), !Contains("weight.grad"));
  CHECK_THAT(second.text(), Contains("blocks.0.redistribute: DTensor(f32[8, 4], S(1))  # 64 B"));
}

TEST_CASE_METHOD(Stack, "a saved view keeps no memory, and is only counted") {
  context.module = root;
  const Id hidden = op("aten.relu.default", {tensor("f32[2, 3]")}, "f32[2, 3]");
  const Id flat = op("aten.view.default", {hidden}, "f32[6]", Call::Kind::kView);
  context.phase = Phase::kBackward;
  role(op("aten.mul.Tensor", {hidden, flat}, "f32[6]"), Role::Kind::kGradient, "weight");
  CHECK_THAT(document().text(),
             Contains("saved for backward:  # 1 tensor, 24 B on this rank; also 1 view\n"
                      "  relu: f32[2, 3]  # 24 B\n\n"));
  CHECK_THAT(document({.part = graph::Part::kBackward}).text(),
             Contains("  view: f32[6]  # no memory of its own\n"));
}

TEST_CASE_METHOD(Stack, "a layer that differs is not folded, and nothing is on request") {
  add_layers(4);
  for (Layer& layer : layers) {
    forward(layer);
    if (&layer == &layers[2]) x = dtensor_op("aten.relu.default", {x}, "f32[8, 4]", "S(1)");
  }
  backward();
  const std::string text = document().text();
  CHECK_THAT(text, Contains("blocks.1 (Block): same as blocks.0") && Contains("aten.relu") &&
                       Contains("blocks.3 (Block): same as blocks.0"));
  CHECK_THAT(document({.fold = false}).text(), !Contains("same as"));
}

TEST_CASE_METHOD(Stack, "FSDP's prefetches between layers are folded with them") {
  add_layers(5);
  for (std::size_t index = 0; index < layers.size(); ++index) {
    if (index + 2 < layers.size()) {
      context = {.module = layers[index + 2].module, .phase = Phase::kForward, .agent = "fsdp"};
      collective(CollectiveKind::kAllGather, group(tp), tensor("f32[8]"), "f32[16]");
    }
    forward(layers[index]);
  }
  const std::string text = document().text();
  CHECK_THAT(text, Contains("fsdp.all_gather(on=tp)  # 64 B"));
  CHECK_THAT(text, Contains("blocks.1 to blocks.4 (Block): same as blocks.0, with the prefetching "
                            "between them  # 10 nodes, 6 collectives, 640 B"));
}

TEST_CASE_METHOD(Stack, "a micro-batch that repeats the one before is one line") {
  add_layers(2);
  for (int batch = 0; batch < 3; ++batch) {
    x = role(dtensor("f32[8, 4]", tp, "S(1)"), Role::Kind::kInput, "x");
    step();
  }
  const std::string text = document().text();
  CHECK_THAT(text, Contains("\nforward 2: same as forward 1  # 5 nodes"));
  CHECK(text.find("saved for backward") == text.rfind("saved for backward"));
}

TEST_CASE_METHOD(Stack, "regions are sections with totals, and say whether Inductor gets them") {
  add_layers(2);
  region("stage=0");
  forward(layers[0]);
  region("compile_with_inductor=flex");
  forward(layers[1]);
  backward();
  const std::string text = document({.fold = false}).text();
  CHECK_THAT(text, Contains("region stage=0:  # 4 nodes, 2 collectives, 256 B\n"));
  CHECK_THAT(text, Contains("region compile_with_inductor=flex:  # 2 nodes, 1 collective, 128 B; "
                            "marked for Inductor\n"));
}

TEST_CASE_METHOD(Stack, "a wrapper and the module in it are one section") {
  add_layers(1);
  trace.modules[layers[0].module].class_name = "CheckpointWrapper";
  layers[0].module = module("blocks.0", "Block", layers[0].module);
  step();
  CHECK_THAT(document().text(), Contains("blocks.0 (Block):") && !Contains("Wrapper"));
}

TEST_CASE_METHOD(Stack, "dead nodes are dropped, but not what communicates or changes an input") {
  add_layers(1);
  op("aten.unused.default", {tensor("f32[2]")}, "f32[2]");
  in_place("aten.add_.Tensor", {role(tensor("f32[]"), Role::Kind::kBuffer, "calls")});
  collective(CollectiveKind::kAllReduce, group(tp), tensor("f32[3]"), "f32[3]");
  step();
  CHECK_THAT(document().text(), !Contains("aten.unused") && Contains("1 dead node dropped") &&
                                    Contains("aten.add_.Tensor(calls)") &&
                                    Contains("f32[3] = all_reduce("));
}

TEST_CASE_METHOD(Stack, "a view that undoes another is left out at DTensor level alone") {
  const Id weight = role(tensor("f32[2, 3]"), Role::Kind::kParameter, "weight");
  const Id turned = op("aten.t.default", {weight}, "f32[3, 2]", Call::Kind::kView);
  op("aten.sin.default", {op("aten.t.default", {turned}, "f32[2, 3]", Call::Kind::kView)},
     "f32[2, 3]");
  CHECK_THAT(document().text(), Contains("aten.sin(weight)") && !Contains("aten.t("));
  CHECK_THAT(document({.level = graph::Level::kLocal}).text(), Contains("aten.sin(t_1)"));
}

TEST_CASE_METHOD(Stack, "an implicit redistribution is marked, with its collective") {
  enter("aten.softmax.default", {x});
  const Id full = redistribute(x, "R");
  const Id result = op("aten.softmax.default", {local(full)}, "f32[8, 4]");
  leave({dtensor("f32[8, 4]", tp, "R", result)});
  CHECK_THAT(document().text(),
             Contains("= implicit_redistribute(x)  # S(1) -> R on tp; all_gather on tp, 128 B\n") &&
                 Contains("= aten.softmax(redistribute)\n"));
}

TEST_CASE_METHOD(Stack, "a layer's variable does not take the name of its parameter") {
  add_layers(1);
  trace.roles.back().name = "blocks.0.partial";
  step();
  CHECK_THAT(document().text(), Contains("partial_1: DTensor(f32[8, 4], P(sum))"));
}

TEST_CASE_METHOD(Stack, "control characters in the user's names reach no terminal") {
  add_layers(1);
  region("red\x1b[31m\nline\xc2\x9b");
  step();
  const GraphDocument printed = document();
  CHECK_THAT(printed.text(), Contains(R"(region red\x1b[31m\x0aline\x9b:)") && !Contains("\x1b"));
  CHECK_THAT(printed.text(/*color=*/true),
             Contains("\x1b[35mP(sum)\x1b[0m") && !Contains("\x1b[31m"));
}

TEST_CASE("the difference between two ranks leaves out tensors that are only renumbered") {
  const auto print = [](int rank, bool extra) {
    Stack run(rank);
    Id value = run.tensor("f32[2]");
    if (extra) value = run.op("aten.sin.default", {value}, "f32[2]");
    for (const int size : {3, 4, 5, 6, 7, 8}) {
      value = run.op("aten.sin.default", {value}, fmt::format("f32[{}]", size));
    }
    return run.document();
  };
  CHECK_THAT(diff_graphs(print(0, false), print(1, false), false),
             Contains("ranks 0 and 1 have the same graph (recorded)\n"));
  const std::string difference = diff_graphs(print(0, false), print(1, true), false);
  CHECK_THAT(difference, Contains("--- rank 0 (recorded)\n+++ rank 1 (recorded)\n") &&
                             Contains("\n+    sin: f32[2] = aten.sin(constant)\n") &&
                             !Contains("f32[8]"));
}

}  // namespace
}  // namespace shardlens
