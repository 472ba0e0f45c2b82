#include "worker/sequencer.h"

#include "worker/gpu_sequencer.h"

namespace shardkeep {
namespace {

// A CPU's collectives block nothing but their own thread. So its meetings are all-reduces, and it
// follows the schedule without asking whether its peers are there.
class CpuSequencer final : public Sequencer {
 public:
  explicit CpuSequencer(const StepContext& context) : Sequencer(context) {}

  absl::Status Fetch(const v1::TrainerMessage& request) override {
    gathers_.Note(request.fetch().bucket());
    return FollowSchedule(request);
  }

  absl::Status BeginMeeting() override {
    if (std::exchange(meeting_, true)) return absl::OkStatus();
    SK_RETURN_IF_ERROR(context_.generation.gatherer().Drain());
    return context_.term.attendance.Begin();
  }

  absl::StatusOr<std::optional<Agenda>> Meet(Agenda own, bool /*patient*/) override {
    SK_RETURN_IF_ERROR(JoinGathers(gathers_.Tick()));
    if (own.with_gradients() == 0) context_.generation.reducer().Measure(own);
    SK_RETURN_IF_ERROR(context_.generation.reducer().Share(own));
    return own;
  }

  absl::Status BeforeReduction() override { return JoinGathers(gathers_.Tick()); }
};

}  // namespace

std::unique_ptr<Sequencer> Sequencer::For(const StepContext& context) {
  if (context.on_gpu()) return std::make_unique<GpuSequencer>(context);
  return std::make_unique<CpuSequencer>(context);
}

absl::Status Sequencer::JoinGathers(std::span<const int> buckets) {
  for (const int bucket : buckets) {
    SK_ASSIGN_OR_RETURN(std::byte* const spare, context_.generation.SpareBucket(bucket));
    context_.generation.gatherer().Gather(bucket, spare, context_.ReplyOnSuccess(std::nullopt));
  }
  return absl::OkStatus();
}

absl::Status Sequencer::FollowSchedule(const v1::TrainerMessage& request) {
  const std::vector<int> due = gathers_.Take(request.fetch().bucket());
  if (due.empty()) {
    FetchAlone(request);
    return absl::OkStatus();
  }
  SK_RETURN_IF_ERROR(BeginMeeting());
  SK_RETURN_IF_ERROR(JoinGathers(std::span(due).first(due.size() - 1)));
  return GatherForTrainer(request.fetch(), waits_on_stream());
}

void Sequencer::FetchAlone(const v1::TrainerMessage& request) {
  context_.generation.fetcher().Serve(request, context_.reply);
}

absl::Status Sequencer::GatherForTrainer(const v1::Fetch& fetch, bool queued) {
  SK_RETURN_IF_ERROR(context_.FollowTrainer(Plan::FetchFence(fetch.slot())));
  v1::WorkerMessage fetched;
  fetched.mutable_fetched()->set_slot(fetch.slot());
  fetched.mutable_fetched()->set_queued(queued);
  context_.generation.gatherer().Gather(
      fetch.bucket(), context_.store.FetchSlot(fetch.slot(), fetch.bucket()).data(),
      context_.ReplyOnSuccess(queued ? std::nullopt : std::optional(fetched)));
  if (queued) context_.ReplyBehindFence(Plan::FetchedFence(fetch.slot()), std::move(fetched));
  return absl::OkStatus();
}

}  // namespace shardkeep
