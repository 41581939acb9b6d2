// An accelerator whose memory is the host's and whose kernels are the CPU's. stand_in.py says what
// it imitates. Only small headers are included, because they decide how long the build takes.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <map>
#include <mutex>

namespace {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::Stream;
using torch::jit::Stack;

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr DeviceIndex kDeviceCount = 2;

// `StandIn` in stand_in.py has the same fields in the same order, and describes them.
struct State {
  std::atomic<int64_t> kernels, host_reads, uploads, allocated, peak, memory_limit;
  std::atomic<int64_t> has_asserted, kernels_until_error, is_like_mps, is_capturing;
} state;

thread_local DeviceIndex current_index = 0;
// The copies by which a kernel gets to the CPU and back are not the program's.
thread_local bool is_in_kernel = false;

Device current_device() { return Device(kType, current_index); }

// What the host can notice ------------------------------------------------------------------------

void report_assert() {
  state.kernels_until_error = 0;
  TORCH_CHECK(false,
              "CUDA error: device-side assert triggered\nCUDA kernel errors might be asynchronously "
              "reported at some other API call, so the stacktrace below might be incorrect.");
}

void launch() {
  if (is_in_kernel) return;
  state.kernels++;
  if (state.has_asserted && state.kernels_until_error-- <= 0) report_assert();
}

void wait_for_device(std::atomic<int64_t>& count) {
  if (is_in_kernel) return;
  count++;
  TORCH_CHECK(!state.is_capturing, "CUDA error: operation not permitted when stream is capturing");
  if (state.has_asserted) report_assert();
}

// Memory ------------------------------------------------------------------------------------------

struct Block {
  void* data;
  int64_t size;
};

void free_block(void* context) {
  auto* block = static_cast<Block*>(context);
  state.allocated -= block->size;
  std::free(block->data);
  delete block;
}

void* aligned(size_t size) { return size ? std::aligned_alloc(64, (size + 63) / 64 * 64) : nullptr; }

struct DeviceMemory : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    auto size = static_cast<int64_t>(bytes);
    if (state.memory_limit && state.allocated + size > state.memory_limit) {
      TORCH_CHECK(!state.is_like_mps, "MPS backend out of memory. Tried to allocate ", size, " B");
      TORCH_CHECK_WITH(OutOfMemoryError, false, "CUDA out of memory. Tried to allocate ", size, " B");
    }
    auto* block = new Block{aligned(bytes), size};
    // A caching allocator hands out used blocks. These bytes are NaN in every float type.
    if (bytes) std::memset(block->data, 0xFF, bytes);
    state.peak = std::max<int64_t>(state.peak, state.allocated += size);
    return {block->data, block, free_block, current_device()};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }
} device_memory;

struct PinnedMemory : c10::Allocator {
  static inline std::map<const char*, size_t> blocks;
  static inline std::mutex lock;

  static void release(void* data) {
    std::lock_guard held(lock);
    blocks.erase(static_cast<char*>(data));
    std::free(data);
  }
  static bool holds(const void* pointer) {
    std::lock_guard held(lock);
    auto* place = static_cast<const char*>(pointer);
    auto block = blocks.upper_bound(place);
    return block != blocks.begin() && (--block, place < block->first + block->second);
  }
  c10::DataPtr allocate(size_t bytes) override {
    void* data = aligned(bytes);
    std::lock_guard held(lock);
    if (data) blocks[static_cast<char*>(data)] = bytes;
    return {data, data, release, Device(c10::kCPU)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }
} pinned_memory;

void resize_storage(const c10::Storage& storage, size_t bytes) {
  c10::DeviceGuard on(storage.device());
  auto fresh = device_memory.allocate(bytes);
  if (auto kept = std::min(bytes, storage.nbytes())) std::memcpy(fresh.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(bytes);
}

c10::ScalarType supported(std::optional<c10::ScalarType> dtype) {
  auto type = c10::dtype_or_default(dtype);
  TORCH_CHECK_TYPE(!(state.is_like_mps && type == c10::kDouble),
                   "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't "
                   "support float64. Please use float32 instead.");
  return type;
}

const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

Tensor empty(c10::IntArrayRef shape, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
             std::optional<Device> device, std::optional<bool>, std::optional<c10::MemoryFormat> format) {
  c10::OptionalDeviceGuard on(device);
  return at::detail::empty_generic(shape, &device_memory, kKeys, supported(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef shape, c10::IntArrayRef strides, std::optional<c10::ScalarType> dtype,
                     std::optional<c10::Layout>, std::optional<Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard on(device);
  return at::detail::empty_strided_generic(shape, strides, &device_memory, kKeys, supported(dtype));
}

const Tensor& resize(const Tensor& tensor, c10::IntArrayRef shape, std::optional<c10::MemoryFormat>) {
  if (tensor.sizes() == shape) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  auto needed = at::detail::computeStorageNbytesContiguous(shape, tensor.itemsize(), tensor.storage_offset());
  if (tensor.numel() && needed > tensor.storage().nbytes()) resize_storage(tensor.storage(), needed);
  return tensor;
}

Tensor& set_storage(Tensor& tensor, c10::Storage storage, int64_t offset, c10::IntArrayRef shape,
                    c10::IntArrayRef strides) {
  auto* self = tensor.unsafeGetTensorImpl();
  self->set_storage_keep_dtype(std::move(storage));
  self->set_storage_offset(offset);
  strides.empty() ? self->set_sizes_contiguous(shape) : self->set_sizes_and_strides(shape, strides);
  return tensor;
}

// Copies ------------------------------------------------------------------------------------------

Tensor seen_from_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  auto* data = const_cast<void*>(tensor.const_data_ptr());
  auto alias = at::from_blob(data, tensor.sizes(), tensor.strides(), at::dtype(tensor.scalar_type()));
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

Tensor copy(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (!is_in_kernel && state.is_like_mps) supported(to.scalar_type());
  bool waits = to.is_cpu() ? !(non_blocking && PinnedMemory::holds(to.const_data_ptr()))
                           : from.is_cpu() && !non_blocking;
  waits ? wait_for_device(to.is_cpu() ? state.host_reads : state.uploads) : launch();
  // What is queued behind a kernel that asserts never runs.
  bool is_lost = state.has_asserted && to.is_cpu() && !is_in_kernel;
  if (to.numel() && !is_lost) seen_from_host(to).copy_(seen_from_host(from));
  return to;
}

Tensor copy_and_resize(const Tensor& from, const Tensor& to) {
  return copy(from, resize(to, from.sizes(), {}), false);
}

c10::Scalar read_scalar(const Tensor& tensor) {
  wait_for_device(state.host_reads);
  return seen_from_host(tensor).item();
}

// Random numbers ----------------------------------------------------------------------------------

at::Generator& generator_of(DeviceIndex index) {
  static at::Generator all[kDeviceCount] = {at::detail::createCPUGenerator(0), at::detail::createCPUGenerator(1)};
  return all[index < 0 ? current_index : index];
}

// CPU kernels draw from the CPU's generator, so a device lends it its own state for a while.
void swap_random_states(DeviceIndex index) {
  at::Generator host = at::detail::getDefaultCPUGenerator();
  auto before = host.get_state();
  host.set_state(generator_of(index).get_state());
  generator_of(index).set_state(before);
}

struct RunningKernel {
  static inline std::recursive_mutex random_lock;
  const bool was_in_kernel = std::exchange(is_in_kernel, true);
  const bool draws;

  explicit RunningKernel(bool is_random) : draws(is_random && !was_in_kernel) {
    if (draws) random_lock.lock(), swap_random_states(current_index);
  }
  ~RunningKernel() {
    if (draws) swap_random_states(current_index), random_lock.unlock();
    is_in_kernel = was_in_kernel;
  }
};

// Kernels -----------------------------------------------------------------------------------------

bool mentions(const std::string& text, std::initializer_list<const char*> phrases) {
  return std::any_of(phrases.begin(), phrases.end(), [&](auto it) { return text.find(it) != text.npos; });
}

std::vector<Tensor> tensors_in(const c10::IValue& argument) {
  std::vector<Tensor> found;
  for (auto& item : argument.isList() ? argument.toListRef() : c10::ArrayRef<c10::IValue>(argument))
    if (item.isTensor() && item.toTensor().defined()) found.push_back(item.toTensor());
  return found;
}

// The distinct devices of a call. Numbers, and the indices of `x[...]`, may come from the CPU.
std::vector<Device> devices_of(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
  std::vector<Device> devices;
  for (size_t at = 0; at < arguments.size(); at++) {
    bool is_index = schema.arguments()[at].name() == "indices" && arguments[at].isList();
    for (auto& tensor : tensors_in(arguments[at])) {
      bool is_exempt = tensor.is_cpu() && (is_index || tensor.dim() == 0);
      if (!is_exempt && std::find(devices.begin(), devices.end(), tensor.device()) == devices.end())
        devices.push_back(tensor.device());
    }
  }
  return devices;
}

// The call still needs results of the right shape. They come from operands that are all zero.
void make_harmless(const c10::FunctionSchema& schema, Stack& stack) {
  auto harmless = [&](const Tensor& tensor) {
    return tensor.clone().fill_(mentions(schema.name(), {"multinomial", "_assert_async"}) ? 1 : 0);
  };
  auto argument = stack.end() - schema.arguments().size();
  for (auto& declared : schema.arguments()) {
    auto& value = *argument++;
    if (declared.alias_info() && declared.alias_info()->isWrite()) continue;
    if (value.isTensor() && value.toTensor().defined()) value = harmless(value.toTensor());
    if (!value.isList()) continue;
    auto items = value.toList().copy();
    for (size_t at = 0; at < items.size(); at++)
      if (auto item = items.get(at); item.isTensor() && item.toTensor().defined())
        items.set(at, harmless(item.toTensor()));
    value = items;
  }
}

// The CPU raises these at once. On CUDA they are asserts inside the kernel.
bool is_assert_on_device(const std::string& name, const std::string& message) {
  return name == "aten::_assert_async" ||
         mentions(message, {"index out of range", "out of bounds", "between 0 and 1", "Index is supposed",
                            "probability tensor contains", "invalid multinomial", "out of range: tried",
                            "Expected idx >= 0", "Index ", "is out of DATA bounds"});
}

void run_kernel(const c10::OperatorHandle& op, Stack* stack) {
  auto& schema = op.schema();
  auto& name = schema.name();
  auto devices = devices_of(schema, torch::jit::last(*stack, schema.arguments().size()));
  if (devices.size() > 1 && mentions(name, {"_foreach_"}))
    return op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, *stack);
  TORCH_CHECK(devices.size() < 2, "Expected all tensors to be on the same device, but found at least two devices, ",
              devices[0], " and ", devices[1], ", in ", name);
  TORCH_CHECK_NOT_IMPLEMENTED(!(state.is_like_mps && name == "aten::take"),
                              "The operator 'aten::take' is not currently implemented for the MPS device.");
  // The shape of these results depends on values, so the host has to wait for them.
  bool waits = mentions(name, {"::equal", "::nonzero", "::masked_select", "::bincount", "unique"});
  waits ? wait_for_device(state.host_reads) : launch();

  c10::OptionalDeviceGuard on(devices.empty() || devices[0].is_cpu() ? std::optional<Device>() : devices[0]);
  RunningKernel running(op.hasTag(at::Tag::nondeterministic_seeded));
  Stack arguments = *stack;
  try {
    at::native::cpu_fallback(op, stack);
  } catch (const c10::Error& error) {
    if (state.is_like_mps || !is_assert_on_device(name, error.what_without_backtrace())) throw;
    make_harmless(schema, *stack = arguments);
    at::native::cpu_fallback(op, stack);
    state.has_asserted = true;
  }
}

// A view only rearranges sizes and strides, so the CPU's code works on a tensor of any device.
void make_view(const c10::OperatorHandle& op, Stack* stack) {
  op.callBoxedForDispatchKey(c10::DispatchKey::CPU, *stack);
}

// Devices, streams and events ---------------------------------------------------------------------

struct Event {
  double milliseconds;
  int64_t kernels_before;
};

struct Runtime : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }
  Device getDevice() const override { return current_device(); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_index = device.index();
  }
  Device exchangeDevice(Device device) const override {
    auto before = current_device();
    setDevice(device);
    return before;
  }
  void synchronizeDevice(DeviceIndex) const override { wait_for_device(state.host_reads); }

  Stream getStream(Device device) const noexcept override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {
    TORCH_CHECK(!state.is_like_mps, "Backend doesn't support synchronizing streams.");
    wait_for_device(state.host_reads);
  }
  // Older versions of torch have nothing for this to override.
  virtual bool isStreamCapturing(const Stream&) const { return state.is_capturing; }

  void record(void** event, const Stream&, DeviceIndex, c10::EventFlag) const override {
    std::chrono::duration<double, std::milli> now = std::chrono::steady_clock::now().time_since_epoch();
    destroyEvent(std::exchange(*event, new Event{now.count(), state.kernels}), 0);
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override {
    if (state.has_asserted) report_assert();
    return true;
  }
  void synchronizeEvent(void*) const override { wait_for_device(state.host_reads); }
  double elapsedTime(void* first, void* second, DeviceIndex) const override {
    auto *start = static_cast<Event*>(first), *end = static_cast<Event*>(second);
    TORCH_CHECK(!state.is_like_mps || end->kernels_before > start->kernels_before,
                "End event was not recorded after start event");
    return end->milliseconds - start->milliseconds;
  }
};

struct Hooks : at::PrivateUse1HooksInterface {
  // Older versions of torch have nothing for these two to override.
  virtual bool isBuilt() const { return true; }
  virtual bool isAvailable() const { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return kDeviceCount; }
  DeviceIndex getCurrentDevice() const override { return current_index; }
  void setCurrentDevice(DeviceIndex index) const override { current_index = index; }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override { return generator_of(index); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* data) const override { return PinnedMemory::holds(data); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Runtime);

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_kernel>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  c10::SetAllocator(kType, &device_memory);
  at::RegisterPrivateUse1HooksInterface(new Hooks);

  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("_copy_from", copy);
  library.impl("_copy_from_and_resize", copy_and_resize);
  library.impl("_local_scalar_dense", read_scalar);
  for (auto name : {"as_strided", "view", "unfold", "_reshape_alias", "view_as_real", "view_as_complex",
                    "set_.source_Storage", "set_.source_Tensor"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&make_view>());

  // torch would take these apart for a device that it does not know. On CUDA each is one launch.
  std::vector<std::string> fused = {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm"};
  for (auto& op : c10::Dispatcher::singleton().getAllOpNames())
    if (mentions(op.name, {"aten::_foreach_"}) && !mentions(op.overload_name, {"out"}) && !mentions(op.name, {"copy"}))
      fused.push_back(c10::toString(op));
  for (auto& name : fused) library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&run_kernel>());
}

}  // namespace

extern "C" State* stand_in_state() { return &state; }
extern "C" void stand_in_swap_random_states(int index) { swap_random_states(index); }
