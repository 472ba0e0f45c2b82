#include "client/feed/owners.h"

#include <algorithm>
#include <thread>

#include "common/base/defaults.h"
#include "common/base/limits.h"
#include "common/status.h"

namespace shardkeep {
namespace {

constexpr int kCallsAtOnce = 16;
constexpr int kMostAlignments = 8;
constexpr int64_t kBytesPerPull = kMaxMessageBytes / 2;
constexpr int64_t kBytesAroundPatch = 16;
// A worker that has frozen is noticed much sooner, by pings.
constexpr absl::Duration kLongestCall = absl::Minutes(5);
constexpr absl::Duration kLongestUnpin = absl::Seconds(2);

}  // namespace

Owners::Owners(const ModelFinder& finder, uint64_t reader, FoundModel model,
               std::atomic<int64_t>& bytes_received)
    : job_(finder.job()),
      reader_(reader),
      model_(std::move(model)),
      bytes_received_(bytes_received),
      peers_(finder.credentials(), absl::Seconds(kDefaultLeaseSeconds)),
      pins_(model_.addresses.size()) {}

template <typename Request>
auto Owners::Call(int member, Request& request, absl::Duration timeout) {
  request.set_job(job_);
  request.mutable_subscription()->set_model_id(model_.id);
  request.mutable_subscription()->set_reader(reader_);
  auto response = peers_.Call(model_.addresses[member], request, timeout);
  if (response.ok()) {
    bytes_received_ += static_cast<int64_t>(response->ByteSizeLong());
  } else if (!absl::IsResourceExhausted(response.status())) {
    // Even a refusal may come from another job's worker, which now has that port.
    response =
        Aborted("the worker at ", model_.addresses[member], ": ", response.status().message());
  }
  return response;
}

absl::Status Owners::ForEach(absl::FunctionRef<absl::Status(int)> call) {
  const int members = static_cast<int>(pins_.size());
  std::vector<absl::Status> outcomes(members);
  std::atomic<int> next = 0;
  const auto work = [&] {
    for (int member = 0; (member = next++) < members;) outcomes[member] = call(member);
  };
  std::vector<std::jthread> threads;
  while (std::ssize(threads) + 1 < std::min(kCallsAtOnce, members)) threads.emplace_back(work);
  work();
  threads.clear();
  absl::Status status;
  for (const absl::Status& outcome : outcomes) status.Update(outcome);
  return status;
}

absl::Status Owners::PinAt(int member, v1::PinRequest request) {
  v1::PinResponse& pin = pins_[member];
  pin.clear_version();
  request.set_known_layout(pin.layout_digest());
  SK_ASSIGN_OR_RETURN(v1::PinResponse response, Call(member, request, kLongestCall));
  if (!response.has_version()) return absl::OkStatus();
  if (response.members() != std::ssize(pins_)) return Aborted("the job has changed its size.");
  if (!response.has_layout()) response.mutable_layout()->Swap(pin.mutable_layout());
  pin = std::move(response);
  return absl::OkStatus();
}

absl::StatusOr<bool> Owners::Pin(int64_t min_steps) {
  v1::PinRequest request;
  request.set_min_steps(min_steps);
  for (int round = 0; round < kMostAlignments; ++round) {
    std::atomic<bool> is_late = false;  // Some member has no such version yet.
    SK_RETURN_IF_ERROR(ForEach([&](int member) {
      const v1::PinResponse& pin = pins_[member];
      if (is_late || (round > 0 && pin.version() >= request.at_least())) return absl::OkStatus();
      const absl::Status status = PinAt(member, request);
      if (!pin.has_version()) is_late = true;
      return status;
    }));
    if (is_late) return false;
    const auto [low, high] = std::ranges::minmax_element(pins_, {}, &v1::PinResponse::version);
    if (low->version() == high->version()) return true;
    // If steps are faster than calls, the members can meet only at a version that is still to come.
    request.set_at_least(high->version() + (uint64_t{1} << round) / 2);
  }
  return false;
}

absl::StatusOr<std::vector<v1::Patch>> Owners::Pull(std::span<const RunId> runs,
                                                    std::optional<uint64_t> base) {
  std::vector<std::vector<size_t>> places(pins_.size());  // In `runs`, by member.
  for (size_t place = 0; place < runs.size(); ++place) places[runs[place].member].push_back(place);
  std::vector<v1::Patch> patches(runs.size());
  const auto pull = [&](int member) {
    const v1::FeedLayout& layout = pins_[member].layout();
    for (std::span<const size_t> rest = places[member]; !rest.empty();) {
      v1::PullRequest request;
      request.set_version(pins_[member].version());
      if (base) request.set_base(*base);
      for (int64_t bytes = 0; bytes < kBytesPerPull && request.runs_size() < std::ssize(rest);) {
        const int index = runs[rest[request.runs_size()]].run;
        const v1::FeedLayout::Run& run = layout.runs(index);
        bytes += run.count() * layout.tensors(run.tensor()).unit() + kBytesAroundPatch;
        request.add_runs(index);
      }
      SK_ASSIGN_OR_RETURN(v1::PullResponse response, Call(member, request, kLongestCall));
      const int count = request.runs_size();
      SK_RETURN_IF_ERROR(
          CheckRange("the number of patches", response.patches_size(), count, count));
      for (int at = 0; at < count; ++at) patches[rest[at]].Swap(response.mutable_patches(at));
      rest = rest.subspan(count);
    }
    return absl::OkStatus();
  };
  SK_RETURN_IF_ERROR(ForEach(pull));
  return patches;
}

void Owners::Unpin(bool keeps, bool leaves) {
  // A member that does not hear this only sends more than it needs to next time.
  ForEach([&](int member) {
    v1::UnpinRequest request;
    request.set_keeps(keeps);
    request.set_leaves(leaves);
    return Call(member, request, kLongestUnpin).status();
  }).IgnoreError();
}

}  // namespace shardkeep
