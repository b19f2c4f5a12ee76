#include "backend/call.h"

#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace shardlens::backend {
namespace {

Argument read_argument(Message& message) {
  return {static_cast<Argument::Kind>(message.integer()), message.integer(), message.real(),
          message.text(), message.list(read_argument)};
}

/// A Python number that was passed for a tensor takes no part in type promotion.
c10::IValue as_parameter(c10::IValue number, const c10::TypePtr& type) {
  if (type->kind() == c10::TypeKind::TensorType) {
    return at::native::wrapped_scalar_tensor(number.toScalar());
  }
  if (type->kind() == c10::TypeKind::FloatType) return number.toScalar().toDouble();
  return number;
}

c10::IValue box(const Argument& argument, c10::TypePtr type, const std::vector<at::Tensor>& inputs,
                const Devices& devices) {
  if (argument.kind == Argument::Kind::kNone) {
    return type->kind() == c10::TypeKind::TensorType ? c10::IValue(at::Tensor()) : c10::IValue();
  }
  if (type->kind() == c10::TypeKind::OptionalType) type = type->containedType(0);
  switch (argument.kind) {
    case Argument::Kind::kBool:
      return as_parameter(argument.integer != 0, type);
    case Argument::Kind::kInteger:
      return as_parameter(argument.integer, type);
    case Argument::Kind::kReal:
      return as_parameter(argument.real, type);
    case Argument::Kind::kComplex:
      return as_parameter(c10::complex<double>(argument.items[0].real, argument.items[1].real),
                          type);
    case Argument::Kind::kText:
      return argument.text;
    case Argument::Kind::kTensor:
      return inputs.at(argument.integer);
    case Argument::Kind::kDevice:
      return devices.pick(argument.integer != 0);
    case Argument::Kind::kList: {
      const c10::TypePtr element = type->containedType(0);
      c10::impl::GenericList list(element);
      for (const Argument& item : argument.items) {
        list.push_back(box(item, element, inputs, devices));
      }
      return list;
    }
    default:
      return {};
  }
}

void collect_tensors(const c10::IValue& result, std::vector<at::Tensor>& tensors) {
  if (result.isTensor()) {
    tensors.push_back(result.toTensor());
  } else if (result.isNone()) {
    tensors.emplace_back();
  } else if (result.isList()) {
    for (const c10::IValue& item : result.toListRef()) collect_tensors(item, tensors);
  }
}

std::vector<at::Tensor> dispatch(const c10::OperatorHandle& op, const Call& call,
                                 const std::vector<at::Tensor>& inputs, const Devices& devices) {
  const std::vector<c10::Argument>& parameters = op.schema().arguments();
  std::vector<c10::IValue> stack;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const Argument& argument = call.arguments.at(i);
    stack.push_back(argument.kind == Argument::Kind::kDefault
                        ? parameters[i].default_value().value_or(c10::IValue())
                        : box(argument, parameters[i].type(), inputs, devices));
  }
  try {
    op.callBoxed(stack);
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error& error) {
    throw Refusal(error.what_without_backtrace());
  } catch (const std::exception& error) {
    throw Refusal(error.what());
  }
  std::vector<at::Tensor> results;
  for (const c10::IValue& result : stack) collect_tensors(result, results);
  return results;
}

bool runs_only_on_cpu(const c10::OperatorHandle& op) {
  return op.hasKernelForDispatchKey(c10::DispatchKey::CPU) &&
         !op.hasComputedKernelForDispatchKey(c10::DispatchKey::CUDA);
}

/// `tensor[mask] = number`. With the number on a GPU, torch would ask the host for the mask's
/// positions, which a CUDA graph cannot do.
bool is_masked_assignment(const Call& call, const std::vector<at::Tensor>& inputs) {
  return call.name == "aten::index_put_" && call.arguments[1].items.size() == 1 &&
         call.arguments[3].integer == 0 && inputs[1].scalar_type() == c10::kBool &&
         inputs[2].dim() == 0;
}

at::Tensor assign_masked(const at::Tensor& tensor, at::Tensor mask, const at::Tensor& number) {
  while (mask.dim() < tensor.dim()) mask = mask.unsqueeze(-1);
  return tensor.copy_(number.to(tensor.scalar_type()).where(mask, tensor));
}

}  // namespace

Call read_call(Message& message) {
  return {message.text(), message.text(), message.list(read_argument)};
}

Devices read_devices(Message& message) {
  return {c10::Device(message.text()), c10::Device(message.text())};
}

std::vector<at::Tensor> invoke(const Call& call, const std::vector<at::Tensor>& inputs,
                               const Devices& devices) {
  const c10::OperatorHandle op =
      c10::Dispatcher::singleton().findSchemaOrThrow(call.name.c_str(), call.overload.c_str());
  if (!devices.host.is_cpu() && is_masked_assignment(call, inputs)) {
    return {assign_masked(inputs[0], inputs[1], inputs[2])};
  }
  // Only then does it return the workspace that its backward needs.
  const c10::AutoGradMode keeps_workspace(call.name == "aten::mkldnn_rnn_layer");
  if (devices.host.is_cpu() || !runs_only_on_cpu(op)) return dispatch(op, call, inputs, devices);

  std::vector<at::Tensor> copies;
  for (const at::Tensor& input : inputs) copies.push_back(input.cpu());
  std::vector<at::Tensor> results = dispatch(op, call, copies, Devices{});
  if (op.schema().is_mutable()) {
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i].is_non_overlapping_and_dense()) inputs[i].copy_(copies[i]);
    }
  }
  for (at::Tensor& result : results) {
    if (result.defined()) result = result.to(devices.host);
  }
  return results;
}

}  // namespace shardlens::backend
