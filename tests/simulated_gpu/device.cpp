// A "cuda" device for a CPU-only torch. Its memory is host memory and its kernels are the CPU's, run at once.
// It keeps CUDA's rules on placement, gives each device an autograd thread, and can warn at each host sync.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

extern "C" {  // set from Python
int device_count = 1;
bool warn_at_sync = false;
}

namespace at {
namespace {

thread_local DeviceIndex current_device = 0;
thread_local c10::StreamId current_stream = 0;
std::atomic<c10::StreamId> stream_count{0};

Device with_index(Device device) { return device.has_index() ? device : Device(kCUDA, current_device); }

struct HostAllocator : Allocator {
  DataPtr allocate(size_t nbytes) override {
    void* data = c10::alloc_cpu(nbytes);
    return {data, data, c10::free_cpu, Device(kCUDA, current_device)};
  }
  void copy_data(void* to, const void* from, size_t nbytes) const override { default_copy_data(to, from, nbytes); }
} allocator;

// Streams are only numbers, and every event has already happened.
struct Guard : c10::impl::NoOpDeviceGuardImpl<kCUDA> {
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return {kCUDA, current_device}; }
  void uncheckedSetDevice(Device device) const noexcept override { current_device = with_index(device).index(); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  Device exchangeDevice(Device device) const override {
    return {kCUDA, std::exchange(current_device, with_index(device).index())};
  }

  static Stream stream(Device device, c10::StreamId id) { return Stream(Stream::UNSAFE, with_index(device), id); }
  Stream getStream(Device device) const noexcept override { return stream(device, current_stream); }
  Stream getNewStream(Device device, int) const override { return stream(device, ++stream_count); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return stream(device, ++stream_count); }
  Stream exchangeStream(Stream next) const noexcept override {
    return stream(next.device(), std::exchange(current_stream, next.id()));
  }

  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(DeviceIndex) const override {}
  double elapsedTime(void*, void*, DeviceIndex) const override { return 1; }
} guard;

// The same memory as a tensor on another device.
Tensor alias_on(Device device, const Tensor& tensor) {
  auto* owner = new Storage(tensor.storage());
  DataPtr data(owner->mutable_data(), owner, [](void* held) { delete static_cast<Storage*>(held); }, device);
  Storage storage(Storage::use_byte_size_t(), owner->nbytes(), std::move(data), c10::GetAllocator(device.type()), true);
  DispatchKeySet keys(device.is_cpu() ? DispatchKey::CPU : DispatchKey::CUDA);
  Tensor alias = detail::make_tensor<TensorImpl>(std::move(storage), keys, tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

template <class Function>
IValue map_tensors(const IValue& value, Function function) {
  if (value.isTensor() && value.toTensor().defined()) return function(value.toTensor());
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, map_tensors(list.get(i), function));
  return list;
}

// Operators that give the host a value, or a tensor whose shape depends on values.
bool reads_back(const std::string& name) {
  for (auto* each : {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2"})
    if (name == each) return true;
  return false;
}

// Every CUDA operator: check placement, run the CPU's kernel on aliases, and put the results on the device.
void run_on_cpu(const c10::OperatorHandle& op, Stack* stack) {
  const auto& schema = op.schema();
  const auto name = schema.name().substr(schema.name().find("::") + 2);
  const DispatchKeySet cpu(DispatchKey::CPU);
  const auto* aliasing = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  if (name == "record_stream") return torch::jit::drop(*stack, 2);
  if ((aliasing && !aliasing->isWrite()) || name == "set_" || name == "resize_") {
    return op.redispatchBoxed(cpu, stack);  // these touch no data
  }

  const bool is_copy = name == "copy_", is_indexing = name == "index" || name == "_index_put_impl_";
  bool has_host_tensor = false, has_mask = false;
  std::optional<Device> device;
  std::vector<std::pair<Tensor, Tensor>> aliases;
  auto to_cpu = [&](const Tensor& tensor) {
    if (!tensor.is_cuda()) {
      has_host_tensor |= is_copy || tensor.dim() > 0;  // CUDA takes a 0-dim CPU tensor as a number
      return tensor;
    }
    TORCH_CHECK(is_copy || device.value_or(tensor.device()) == tensor.device(), "Tensors on two GPUs in ", name);
    device = tensor.device();
    has_mask |= name == "index" && !aliases.empty() && tensor.scalar_type() == kBool;
    return aliases.emplace_back(tensor, alias_on(kCPU, tensor)).second;
  };
  for (auto argument = stack->end() - schema.arguments().size(); argument != stack->end(); ++argument) {
    if (argument->isDevice()) {
      device = with_index(argument->toDevice());
      *argument = Device(kCPU);
    } else {
      *argument = map_tensors(*argument, to_cpu);
    }
  }
  TORCH_CHECK(!has_host_tensor || is_copy || is_indexing, "Expected all tensors to be on the same device in ", name);
  const bool syncs = is_copy ? has_host_tensor && !stack->back().toBool() : has_mask || reads_back(name);
  if (warn_at_sync && syncs) TORCH_WARN("called a synchronizing CUDA operation: ", name);

  {
    AutoDispatchBelowADInplaceOrView below;
    op.redispatchBoxed(cpu, stack);
  }

  for (auto& [original, alias] : aliases) {
    if (original.sizes() == alias.sizes()) continue;
    auto* resized = original.unsafeGetTensorImpl();  // an out= argument
    resized->set_storage_keep_dtype(alias_on(*device, alias).storage());
    resized->set_sizes_and_strides(alias.sizes(), alias.strides(), alias.storage_offset());
  }
  auto to_device = [&](const Tensor& result) {
    for (auto& [original, alias] : aliases)
      if (alias.is_same(result)) return original;
    return is_copy ? result : alias_on(device.value_or(guard.getDevice()), result);
  };
  for (auto result = stack->end() - schema.returns().size(); result != stack->end(); ++result) {
    *result = map_tensors(*result, to_device);
  }
}

}  // namespace

struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  c10::SetAllocator(kCUDA, &allocator);
  c10::impl::DeviceGuardImplRegistrar(kCUDA, &guard);
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {  // its composite kernel would otherwise come before the fallback
  library.impl("copy_", torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
}

}  // namespace at
