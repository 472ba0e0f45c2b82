#pragma once

#include <map>
#include <vector>

#include "client/internal/bucket_fill.h"

namespace shardkeep {

// Remembers which of this trainer's gradients are still in its buffers after their reduction. While
// all that it has added to a tensor is there, it can take that out of the sum again.
class Contributions {
 public:
  explicit Contributions(const Plan& plan) : plan_(plan), incomplete_(plan.tensors()) {}

  void NoteIssued(int bucket, const BucketFill::Target& buffer, std::vector<int> tensors);
  // Call these before a buffer is filled again, and when the sums are used or changed.
  void NoteReuse(const std::byte* buffer);
  void Settle();
  // The sums of these tensors start from nothing again. Call it after Settle.
  void NoteCleared(std::span<const int> tensors);

  // Sets `target` to the tensor's sum, or returns false if some of that is gone.
  bool Read(int tensor, float* target, BucketFill::Writer& writer) const;

 private:
  struct Held {
    int bucket;
    DType dtype;
    std::vector<int> tensors;  // Ascending.
  };

  const Plan& plan_;
  std::map<const std::byte*, Held> held_;  // By buffer.
  std::vector<bool> incomplete_;           // By tensor.
};

}  // namespace shardkeep
