// PyTorch's matrix products as steps of a launch, through the stable C interface that it exports.
#pragma once
#include "interface.h"

namespace lf {

template <class... Arguments> int call_torch(const char* name, Arguments... arguments) {
  auto function = (int (*)(Arguments...))dlsym(loopfuse_torch, name);
  return function ? function(arguments...) : -1;
}

// The words hold the result and then each operand: a pointer, an offset in bytes, a rank, sizes, strides.
template <int Count> void library_product(const char* name, const char* dtype, const Word* words, Fault& fault) {
  void* tensors[Count] = {};
  int failed = 0, type = call_torch(dtype), cpu = call_torch("aoti_torch_device_type_cpu");
  for (void*& tensor : tensors) {
    const i64 rank = words[2].integer, *sizes = &words[3].integer;
    failed |= call_torch("aoti_torch_create_tensor_from_blob", (char*)words[0].pointer + words[1].integer, rank,
                         sizes, sizes + rank, 0LL, type, cpu, 0, &tensor);
    words += 3 + 2 * rank;
  }
  if (!failed) {
    if constexpr (Count == 3) failed = call_torch(name, tensors[0], tensors[1], tensors[2]);
    else failed = call_torch(name, tensors[0], tensors[1], tensors[2], tensors[3], 1.0, 1.0);
  }
  for (void* tensor : tensors) {
    if (tensor) call_torch("aoti_torch_delete_tensor_object", tensor);
  }
  if (failed) fault.raise(RuntimeError, "PyTorch's matrix product failed");
}

}  // namespace lf

#define LF_LIBRARY_PRODUCT(name, dtype, count)                                                               \
  LF_EXPORT void loopfuse_##name##_##dtype(const lf::Word* words, const lf::Range*, lf::Fault& fault) {      \
    lf::library_product<count>("aoti_torch_cpu_" #name "_out", "aoti_torch_dtype_" #dtype, words, fault);    \
  }
