#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "server/features/expression_index.h"

namespace shardlens {

/// A parameter or a buffer, as it is stored between steps.
struct ParameterFacts {
  std::string name;  ///< From the module that lists it: "weight".
  bool buffer = false;
  TensorType type;
  Mesh mesh;                          ///< Of a DTensor.
  std::string placements;             ///< "S(0) on dp, S(1) on tp"; empty for a plain tensor.
  std::int64_t local_bytes = 0;       ///< On the traced rank.
  std::optional<FlatParameter> flat;  ///< Under FSDP1. Its type is then a plain tensor's.
};

/// A module, or a run of numbered siblings that are alike, such as the layers of a model.
struct ModuleNode {
  std::string name;  ///< "attention"; "0 to 31" for a run; the class's name for a root.
  std::string path;  ///< Of the first of a run.
  std::string class_name;
  int repeats = 1;
  /// Its `forward` if that is the user's code, else where the user's code made or used it.
  Location location;
  std::vector<ParameterFacts> parameters;  ///< Its own.
  std::vector<ModuleNode> children;
  /// Of the parameters and buffers in and below one module of the run; tied ones count once.
  std::int64_t local_bytes = 0;
  std::int64_t global_bytes = 0;
};

struct Overview {
  std::vector<Mesh> meshes;  ///< Without those that are a slice of another one.
  std::vector<ModuleNode> modules;
};

Overview overview_of(const ExpressionIndex& index);

/// One module with all that is below it.
ModuleNode describe_module(const ExpressionIndex& index, Id module);

}  // namespace shardlens
