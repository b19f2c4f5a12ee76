#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "backend/message.h"

namespace shardlens::backend {

/// One argument of an operator, with its tensors left as holes.
struct Argument {
  enum class Kind : std::uint8_t {
    kDefault,  ///< Left out: the schema's default applies.
    kNone,
    kBool,
    kInteger,  ///< Also a dtype, a layout or a memory format.
    kReal,
    kComplex,  ///< `items` are the two parts.
    kText,
    kList,
    kTensor,  ///< `integer` is a position in the inputs.
    kDevice,  ///< `integer` is 1 for the accelerator, 0 for the CPU.
  };

  Kind kind = Kind::kDefault;
  std::int64_t integer = 0;
  double real = 0;
  std::string text;
  std::vector<Argument> items;
};

/// An operator of the dispatcher, with one argument for each parameter of its schema.
struct Call {
  std::string name;  ///< "aten::mm".
  std::string overload;
  std::vector<Argument> arguments;
};

/// Where the tensors of a program live.
struct Devices {
  c10::Device accelerator = c10::kCPU;  ///< Takes what was captured on a GPU.
  c10::Device host = c10::kCPU;         ///< Takes what was captured on the CPU.

  [[nodiscard]] c10::Device pick(bool accelerated) const {
    return accelerated ? accelerator : host;
  }
};

/// The operator itself raised. Any other error is a fault of shardlens.
class Refusal : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

Call read_call(Message& message);
Devices read_devices(Message& message);

/// Runs `call` through the boxed dispatcher and returns the tensors among its results, in order,
/// with an undefined one for each `None`. An operator that has only a CPU kernel runs on copies.
std::vector<at::Tensor> invoke(const Call& call, const std::vector<at::Tensor>& inputs,
                               const Devices& devices);

}  // namespace shardlens::backend
