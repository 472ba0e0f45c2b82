// update_kernel DEVICE TENSORS ELEMENTS: times a copy, the norms and AdamW on that many float32
// tensors of that size, and prints the median seconds of each. bench/update.py runs it.
#include <algorithm>
#include <cstdio>
#include <functional>

#include "absl/strings/numbers.h"
#include "common/device/device.h"

namespace shardkeep {
namespace {

constexpr int kRounds = 15;
constexpr int64_t kBucketElements = 1 << 23;  // As by default in training on one rank.

absl::Status Measure(const std::string& name, int64_t tensors, int64_t elements) {
  SK_ASSIGN_OR_RETURN(const auto device, OpenDevice(name, 0));
  SK_ASSIGN_OR_RETURN(const Rule rule, MakeRule("adamw", Options({}), {}));
  std::array<std::unique_ptr<Buffer>, 5> arrays;  // Gradient, weights, two moments, and a spare.
  for (auto& array : arrays) {
    SK_ASSIGN_OR_RETURN(array, device->Allocate(tensors * elements * 4));
  }
  SK_ASSIGN_OR_RETURN(const auto sums, device->Allocate(tensors * 8));
  const std::unique_ptr<Stream> stream = device->NewStream();
  // Zeros would send square roots and divisions down another path than training does.
  stream->Accumulate({{arrays[0]->as<float>(), tensors * elements, 0, nullptr, 0.01F, 0.01F}});

  const int64_t per_bucket = std::max<int64_t>(kBucketElements / elements, 1);
  const auto by_bucket = [&](const auto& task_for, auto launch) {
    for (int64_t first = 0; first < tensors; first += per_bucket) {
      std::vector<decltype(task_for(0))> tasks;
      for (int64_t i = first; i < std::min(first + per_bucket, tensors); ++i) {
        tasks.push_back(task_for(i));
      }
      std::invoke(launch, *stream, std::move(tasks));
    }
  };
  const auto at = [&](int array, int64_t i) { return arrays[array]->as<float>() + i * elements; };
  const auto norm = [&](int64_t i) { return FoldTask{at(0, i), elements, sums->as<double>() + i}; };
  const auto update = [&](int64_t i) {
    return UpdateTask{
        rule, elements, at(0, i), 0.5F, DType::kFloat32, at(1, i), nullptr, {at(2, i), at(3, i)}};
  };
  const std::array<std::function<void()>, 3> works = {
      [&] { stream->Copy(arrays[1]->bytes(), arrays[4]->bytes().data()); },
      [&] { by_bucket(norm, &Stream::Fold); }, [&] { by_bucket(update, &Stream::Update); }};

  std::array<std::vector<int64_t>, 3> times;
  for (size_t turn = 0; turn < kRounds * works.size(); ++turn) {
    stream->BeginSpan();
    works[turn % works.size()]();
    stream->EndSpan([&into = times[turn % works.size()]](const Span& span) {
      into.push_back(span.end_ns - span.start_ns);
    });
  }
  stream->Drain();
  for (std::vector<int64_t>& all : times) {
    std::sort(all.begin(), all.end());
    std::printf("%g\n", static_cast<double>(all[kRounds / 2]) * 1e-9);
  }
  return device->Poll();
}

}  // namespace
}  // namespace shardkeep

int main(int argc, char** argv) {
  int64_t tensors = 0;
  int64_t elements = 0;
  const bool usable = argc == 4 && absl::SimpleAtoi(argv[2], &tensors) &&
                      absl::SimpleAtoi(argv[3], &elements) && tensors > 0 && elements > 0;
  const absl::Status status = usable ? shardkeep::Measure(argv[1], tensors, elements)
                                     : shardkeep::Invalid("give DEVICE TENSORS ELEMENTS");
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
