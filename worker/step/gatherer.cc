#include "worker/step/gatherer.h"

#include <algorithm>

namespace shardkeep {

void Gatherer::AdoptFirstMember(int bucket) {
  // The first member hands out the slices, and their owners spread them, so that its link carries
  // the bucket twice and not once for each member.
  const std::span<std::byte> weights = store_.BucketWeights(bucket);
  Scatter(weights, weights);
  lanes_[0].communicator->AllGather(weights, *lanes_[0].stream);
}

void Gatherer::Scatter(std::span<std::byte> slices, std::span<const std::byte> part) {
  const int members = store_.plan().members();
  const int64_t bytes = std::ssize(slices) / members;
  const int64_t first = part.data() - slices.data();
  std::vector<Transfer> transfers;
  for (int member = 1; member < members; ++member) {
    const int64_t begin = std::max<int64_t>(first, member * bytes);
    const int64_t end = std::min<int64_t>(first + std::ssize(part), (member + 1) * bytes);
    if (begin >= end) continue;
    const std::span<std::byte> run = slices.subspan(begin, end - begin);
    if (self_ == 0) transfers.push_back({member, run, {}});
    if (self_ == member) transfers.push_back({0, {}, run});
  }
  const Lane& lane = lanes_[0];
  lane.communicator->Exchange(std::move(transfers), *lane.stream);
  if (lane.cross_group) {
    lane.cross_group->AdoptFirst(slices.subspan(self_ * bytes, bytes), *lane.stream);
  }
}

void Gatherer::Gather(int bucket, std::byte* target, Completion done) {
  Communicator& communicator = *lanes_[0].communicator;
  Stream& stream = *lanes_[0].stream;
  const std::span<std::byte> weights(target, store_.plan().buckets()[bucket].weight_bytes());
  const size_t bytes = store_.plan().buckets()[bucket].slice_bytes();
  const auto enqueue = [&] {
    stream.Copy({store_.SliceWeights(bucket), bytes}, &weights[self_ * bytes]);
    communicator.AllGather(weights, stream);
  };
  if (const auto& updated = shard_.UpdateOf(bucket)) stream.Wait(updated);
  timer_.Time(kGather, stream, std::ssize(weights), enqueue,
              [&communicator, done = std::move(done)] { done(communicator.Poll()); });
}

void Gatherer::Broadcast(int bucket, std::shared_ptr<Event> updated, Completion done) {
  const Lane& lane = lanes_[turn_++ % lanes_.size()];
  Communicator& communicator = *lane.communicator;
  const std::span<std::byte> weights = store_.BucketWeights(bucket);
  const auto enqueue = [&] {
    communicator.AllGather(weights, *lane.stream);
    if (Fences* fences = store_.shared().fences.get()) {
      fences->Record(Plan::WeightsFence(bucket), *lane.stream);
    }
  };
  lane.stream->Wait(std::move(updated));
  timer_.Time(kBroadcast, *lane.stream, std::ssize(weights), enqueue,
              [&communicator, done = std::move(done)] { done(communicator.Poll()); });
}

absl::Status Gatherer::Drain() {
  absl::Status status;
  for (const Lane& lane : lanes_) {
    lane.stream->Drain();
    status.Update(lane.Poll());
  }
  return status;
}

}  // namespace shardkeep
