#include "worker/step/sequencer.h"

namespace shardkeep {

absl::Status Sequencer::JoinGathers(std::span<const int> buckets) {
  for (const int bucket : buckets) {
    SK_ASSIGN_OR_RETURN(std::byte* const spare, plane_.SpareBucket(bucket));
    plane_.gatherer().Gather(bucket, spare, trainer_.SendOnSuccess(std::nullopt));
  }
  return absl::OkStatus();
}

absl::Status Sequencer::FollowSchedule(const v1::TrainerMessage& request) {
  const std::vector<int> due = gathers_.Take(request.fetch().bucket());
  if (due.empty()) {
    FetchAlone(request);
    return absl::OkStatus();
  }
  SK_RETURN_IF_ERROR(BeginSync());
  SK_RETURN_IF_ERROR(JoinGathers(std::span(due).first(due.size() - 1)));
  return GatherForTrainer(request.fetch(), waits_on_stream());
}

void Sequencer::FetchAlone(const v1::TrainerMessage& request) {
  plane_.fetcher().Serve(request, trainer_.reply());
}

absl::Status Sequencer::GatherForTrainer(const v1::Fetch& fetch, bool queued) {
  SK_RETURN_IF_ERROR(trainer_.FollowFence(Plan::FetchFence(fetch.slot())));
  v1::WorkerMessage fetched;
  fetched.mutable_fetched()->set_slot(fetch.slot());
  fetched.mutable_fetched()->set_queued(queued);
  plane_.gatherer().Gather(fetch.bucket(),
                           plane_.store().FetchSlot(fetch.slot(), fetch.bucket()).data(),
                           trainer_.SendOnSuccess(queued ? std::nullopt : std::optional(fetched)));
  if (queued) trainer_.SendBehindFence(Plan::FetchedFence(fetch.slot()), std::move(fetched));
  return absl::OkStatus();
}

}  // namespace shardkeep
