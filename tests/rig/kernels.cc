#include "tests/rig/kernels.h"

#include <ATen/ops/empty_strided.h>

#include <cstring>
#include <mutex>
#include <unordered_map>

#include "tests/rig/generator.h"
#include "tests/rig/host_tensors.h"
#include "tests/rig/streams.h"

namespace shardkeep::rig {
namespace {

using torch::jit::Stack;

// Returns the values with each tensor replaced, also within lists. Undefined ones stay.
Stack MapTensors(const Stack& values, const std::function<at::Tensor(const at::Tensor&)>& change) {
  Stack mapped;
  for (const c10::IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) {
      mapped.emplace_back(change(value.toTensor()));
    } else if (value.isTensorList() || value.isOptionalTensorList()) {
      c10::impl::GenericList list(value.toList().elementType());
      for (c10::IValue& item : MapTensors(value.toListRef().vec(), change)) list.push_back(item);
      mapped.emplace_back(std::move(list));
    } else {
      mapped.push_back(value);
    }
  }
  return mapped;
}

std::vector<at::Tensor> TensorsIn(const Stack& values) {
  std::vector<at::Tensor> tensors;
  MapTensors(values, [&](const at::Tensor& tensor) { return tensors.emplace_back(tensor); });
  return tensors;
}

bool IsWritten(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

// One call's arguments, of which it owns only what lies on the host.
class Call {
 public:
  Call(const c10::OperatorHandle& op, const Stack& arguments) : op_(op) {
    const bool indexes = op.schema().name().find("index") != std::string::npos;
    arguments_ = MapTensors(arguments, [&](const at::Tensor& tensor) {
      if (tensor.is_privateuseone()) {
        places_.emplace_back(tensor);
        return Marker();
      }
      TORCH_CHECK(tensor.is_cpu() && (tensor.dim() == 0 || indexes), op.schema().name(),
                  " has tensors on both ", kDevice, " and ", tensor.device(), ".");
      at::Tensor copy = tensor.clone();
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
        copy.unsafeGetTensorImpl()->set_wrapped_number(true);
      }
      return copy;
    });
    for (c10::IValue& argument : arguments_) {
      if (argument.isDevice()) argument = c10::Device(c10::kCPU);
    }
  }

  // Returns the arguments for the CPU's kernel, with `make` applied to each place.
  Stack OnHost(at::Tensor (Place::*make)() const) const {
    auto place = places_.begin();
    return MapTensors(arguments_, [&](const at::Tensor& tensor) {
      return tensor.is_same(Marker()) ? (*place++.*make)() : tensor;
    });
  }

  Stack Run(Stack arguments) const {
    op_.callBoxed(&arguments);
    return arguments;
  }

  void SetArgument(size_t index, c10::IValue value) { arguments_[index] = std::move(value); }

 private:
  // A placeholder in the arguments for the next of the places.
  static const at::Tensor& Marker() {
    static const auto* const marker = new at::Tensor(at::empty_strided({}, {}));
    return *marker;
  }

  c10::OperatorHandle op_;
  Stack arguments_;
  std::vector<Place> places_;
};

// The arguments and results of a dry run (see kernels.h). Their tensors are on the meta device.
struct Rehearsal {
  Stack arguments;
  Stack results;
};

Rehearsal Rehearse(const Call& call, at::Tensor (Place::*make)() const) {
  const auto layout_of = [](const at::Tensor& tensor) {
    return at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options().device(at::kMeta));
  };
  const Stack arguments = call.OnHost(make);
  const Stack results = call.Run(arguments);
  return {MapTensors(arguments, layout_of), MapTensors(results, layout_of)};
}

// Appends what the layouts of an operator's results may depend on.
void Describe(const c10::IValue& value, bool with_reals, std::string& key) {
  const auto add = [&](auto number) {
    key.append(reinterpret_cast<char*>(&number), sizeof number);
  };
  key += value.tagKind();
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    add(tensor.scalar_type());
    add(tensor.unsafeGetTensorImpl()->is_wrapped_number());
    add(tensor.dim());
    for (const int64_t size : tensor.sizes()) add(size);
    for (const int64_t stride : tensor.strides()) add(stride);
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) Describe(item, /*with_reals=*/true, key);
  } else if (value.isInt()) {
    add(value.toInt());
  } else if (value.isBool()) {
    add(value.toBool());
  } else if (value.isDouble() && with_reals) {
    add(value.toDouble());
  } else if (value.isString()) {
    key += value.toStringRef();
  }
  key += ';';
}

bool NeedsValues(const c10::OperatorHandle& op, const Stack& arguments) {
  if (op.schema().name() == "aten::index") {
    return std::ranges::any_of(TensorsIn({arguments[1]}), [](const at::Tensor& index) {
      return index.scalar_type() == at::kBool || index.scalar_type() == at::kByte;
    });
  }
  return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
}

Rehearsal RehearseOnce(const c10::OperatorHandle& op, const Stack& arguments, const Call& call) {
  static std::mutex mutex;
  static auto& known = *new std::unordered_map<std::string, Rehearsal>;
  std::string key = op.schema().name() + op.schema().overload_name();
  // A real number gives a shape only to an operator that starts with no tensor, such as arange.
  for (const c10::IValue& argument : arguments) Describe(argument, !arguments[0].isTensor(), key);
  const std::lock_guard lock(mutex);
  if (const auto found = known.find(key); found != known.end()) return found->second;
  try {
    return known[key] = Rehearse(call, &Place::Dummy);
  } catch (const c10::Error&) {
    // Either the call is wrong, and this throws again, or the made-up values were.
    return known[key] = Rehearse(call, &Place::Download);
  }
}

// As on a real GPU, the generator moves on when a kernel is queued. A rehearsal shows how far.
// Returns the generator for the kernel.
at::Generator Draw(Call& call, size_t index, const c10::IValue& given) {
  const bool chosen = given.isGenerator() && given.toGenerator().defined();
  at::Generator generator = chosen ? given.toGenerator() : DefaultGenerator();
  const std::lock_guard lock(generator.mutex());
  at::Generator before = CopyToHost(generator);
  const at::Generator after = CopyToHost(generator);
  call.SetArgument(index, after);
  call.Run(call.OnHost(&Place::Dummy));
  generator.set_state(after.get_state());
  return before;
}

// Gives each `out` argument the shape that the rehearsal has given it.
void ResizeOutputs(const c10::FunctionSchema& schema, const Stack& arguments,
                   const Rehearsal& rehearsal) {
  for (size_t index = 0; index < arguments.size(); ++index) {
    if (!IsWritten(schema.arguments()[index]) || !arguments[index].isTensor()) continue;
    const at::Tensor& tensor = arguments[index].toTensor();
    const at::Tensor& layout = rehearsal.arguments[index].toTensor();
    if (!tensor.defined() || tensor.sizes() == layout.sizes()) continue;
    tensor.resize_(layout.sizes());
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(layout.sizes(), layout.strides());
  }
}

// A result is an argument that was written to, or else gets new memory.
Stack MakeResults(const c10::FunctionSchema& schema, const Stack& arguments,
                  const Rehearsal& rehearsal) {
  Stack results;
  for (size_t index = 0; index < schema.returns().size(); ++index) {
    const c10::Argument& result = schema.returns()[index];
    if (IsWritten(result)) {
      const auto same = std::ranges::find_if(schema.arguments(), [&](const c10::Argument& other) {
        return IsWritten(other) && *other.alias_info() == *result.alias_info();
      });
      results.push_back(arguments.at(same - schema.arguments().begin()));
      continue;
    }
    results.push_back(MapTensors({rehearsal.results[index]}, [](const at::Tensor& layout) {
      return at::empty_strided(layout.sizes(), layout.strides(), layout.options().device(kDevice));
    })[0]);
  }
  return results;
}

void Launch(const c10::FunctionSchema& schema, Call call, const Stack& results) {
  std::vector<Place> places;
  for (const at::Tensor& tensor : TensorsIn(results)) places.emplace_back(tensor);
  const auto work = [call = std::move(call), places = std::move(places)] {
    const PlainDispatch plain;
    const std::vector<at::Tensor> made = TensorsIn(call.Run(call.OnHost(&Place::Alias)));
    for (size_t index = 0; index < places.size(); ++index) {
      const at::Tensor target = places[index].Alias();
      if (target.const_data_ptr() != made.at(index).const_data_ptr()) target.copy_(made[index]);
    }
  };
  gpu::Launch(CurrentStream(), schema.name(), work);
}

}  // namespace

void QueueKernel(const c10::OperatorHandle& op, Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const Stack arguments = torch::jit::pop(*stack, schema.arguments().size());
  const std::optional<int> random = schema.argumentIndexWithName("generator");
  std::optional<at::Generator> generator;
  Rehearsal rehearsal;
  {
    const PlainDispatch plain;
    Call call(op, arguments);
    if (random) generator = Draw(call, *random, arguments[*random]);
    rehearsal = NeedsValues(op, arguments) ? Rehearse(call, &Place::Download)
                                           : RehearseOnce(op, arguments, call);
  }
  ResizeOutputs(schema, arguments, rehearsal);
  const Stack results = MakeResults(schema, arguments, rehearsal);
  stack->insert(stack->end(), results.begin(), results.end());
  if (op.hasTag(at::Tag::data_dependent_output)) return;  // The rehearsal has found the result.
  const PlainDispatch plain;
  Call call(op, arguments);
  if (random) call.SetArgument(*random, *generator);
  Launch(schema, std::move(call), results);
}

}  // namespace shardkeep::rig
