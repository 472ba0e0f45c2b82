#include "worker/gatherer.h"

namespace shardkeep {

absl::Status Gatherer::AdoptFirstMember() {
  for (int bucket = 0; bucket < store_.plan().bucket_count(); ++bucket) {
    // The first member hands out the slices, and their owners spread them, so that its link
    // carries the model twice and not once for each member.
    const std::span<std::byte> weights = store_.BucketWeights(bucket);
    const int members = store_.plan().members();
    const size_t bytes = weights.size() / members;
    std::vector<Transfer> transfers;
    for (int member = 1; member < members; ++member) {
      const std::span<std::byte> slice = weights.subspan(member * bytes, bytes);
      if (self_ == 0) transfers.push_back({member, slice, {}});
      if (self_ == member) transfers.push_back({0, {}, slice});
    }
    lanes_[0].communicator->Exchange(std::move(transfers), *lanes_[0].stream);
    lanes_[0].communicator->AllGather(weights, *lanes_[0].stream);
  }
  return Drain();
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
    status.Update(lane.communicator->Poll());
  }
  return status;
}

}  // namespace shardkeep
