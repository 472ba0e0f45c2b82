#include "worker/step/fetcher.h"

#include "common/base/limits.h"
#include "common/sharding/wire.h"
#include "worker/state/fence_wait.h"

namespace shardkeep {

absl::Status CheckFetch(const Plan& plan, const v1::Fetch& fetch) {
  SK_RETURN_IF_ERROR(CheckIndex("a fetch slot", fetch.slot(), plan.fetch_slots()));
  SK_RETURN_IF_ERROR(CheckIndex("a bucket", fetch.bucket(), plan.bucket_count()));
  if (plan.buckets()[fetch.bucket()].fetched()) return absl::OkStatus();
  return Invalid("bucket ", fetch.bucket(), " is not sharded.");
}

absl::StatusOr<std::unique_ptr<Fetcher>> Fetcher::Create(const WorkerOptions& options,
                                                         Timeline& timeline, absl::Duration lease,
                                                         Shard& shard, PeerGroup group,
                                                         PeerArenas arenas) {
  std::unique_ptr<Fetcher> fetcher(
      new Fetcher(options, timeline, lease, shard, std::move(group), std::move(arenas)));
  SK_ASSIGN_OR_RETURN(HostBridge bridge,
                      HostBridge::Create(*options.backend.device, *fetcher->stream_));
  fetcher->bridge_.emplace(std::move(bridge));
  return fetcher;
}

Fetcher::Fetcher(const WorkerOptions& options, Timeline& timeline, absl::Duration lease,
                 Shard& shard, PeerGroup group, PeerArenas arenas)
    : options_(options),
      timeline_(timeline),
      store_(shard.store()),
      reader_(shard.reader()),
      peer_reader_(std::move(group), lease, shard.reader()),
      arenas_(std::move(arenas)),
      stream_(options.backend.device->NewStream()) {}

void Fetcher::Serve(v1::TrainerMessage request, Reply reply) {
  thread_.Enqueue([this, request = std::move(request), reply = std::move(reply)](Span&) {
    if (abandoned_) return;
    v1::WorkerMessage message;
    if (request.has_fetch()) {
      message.mutable_fetched()->set_slot(request.fetch().slot());
      const absl::Status status = Fetch(request.fetch());
      if (!status.ok()) *message.mutable_fetched()->mutable_error() = ToProto(status);
    } else if (auto values = Read(request.read()); values.ok()) {
      *message.mutable_values() = *std::move(values);
    } else {
      *message.mutable_values()->mutable_error() = ToProto(values.status());
    }
    reply(std::move(message));
  });
}

void Fetcher::Pause() {
  thread_.Enqueue([this](Span&) { peer_reader_.ForgetVersions(); });
  thread_.Drain();
}

void Fetcher::Abandon() {
  abandoned_ = true;
  StopRetrying();
  peer_reader_.Abort();
}

absl::Status Fetcher::Fetch(const v1::Fetch& fetch) {
  const Plan& plan = store_.plan();
  SK_RETURN_IF_ERROR(CheckFetch(plan, fetch));
  SK_RETURN_IF_ERROR(AwaitFence(options_, store_, Plan::FetchFence(fetch.slot()), [this] {
    return abandoned_ ? absl::CancelledError() : absl::OkStatus();
  }));
  Span span{.start_ns = NowNs()};
  for (int member = 0; member < plan.members(); ++member) {
    SK_RETURN_IF_ERROR(peer_reader_.AwaitVersion(member, ShardVersion{fetch.version()}));
  }
  span.peer_wait_ns = NowNs() - span.start_ns;
  absl::SleepFor(options_.delays[kGather]);
  absl::Status status;
  // Each member starts at its own slice, so that they do not all ask the same owner at once.
  for (int turn = 0; turn < plan.members() && status.ok(); ++turn) {
    status = FetchSlice(fetch, (store_.member() + turn) % plan.members());
  }
  stream_->Drain();
  span.end_ns = NowNs();
  timeline_.AddSpan(kGather, span, plan.buckets()[fetch.bucket()].weight_bytes());
  return status.ok() ? options_.backend.device->Poll() : status;
}

absl::Status Fetcher::FetchSlice(const v1::Fetch& fetch, int member) {
  const Bucket& bucket = store_.plan().buckets()[fetch.bucket()];
  std::byte* const target =
      store_.FetchSlot(fetch.slot(), fetch.bucket()).data() + member * bucket.slice_bytes();
  if (const Buffer* shards = member == store_.member() ? store_.shards() : arenas_[member].get()) {
    stream_->Copy(shards->bytes().subspan(bucket.weights_offset, bucket.slice_bytes()), target);
    return absl::OkStatus();
  }
  v1::Range range;
  range.set_bucket(fetch.bucket());
  for (int64_t at = 0; at < bucket.slice_elements; at += kMaxRangeElements) {
    range.set_offset(at);
    range.set_count(std::min(kMaxRangeElements, bucket.slice_elements - at));
    SK_ASSIGN_OR_RETURN(const std::string values,
                        peer_reader_.Read(member, ShardVersion{fetch.version()}, range));
    if (std::ssize(values) != range.count() * SizeOf(bucket.dtype)) {
      return absl::InternalError("a worker has answered a read with another length.");
    }
    SK_RETURN_IF_ERROR(
        bridge_->Upload(std::as_bytes(std::span(values)), target + at * SizeOf(bucket.dtype)));
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::Values> Fetcher::Read(const v1::Read& read) {
  if (!read.has_range()) {
    return reader_.Histories(ShardVersion{read.version()}, options_.timeout);
  }
  SK_RETURN_IF_ERROR(CheckIndex("a member", read.member(), store_.plan().members()));
  v1::Values values;
  SK_ASSIGN_OR_RETURN(*values.mutable_values(),
                      peer_reader_.Read(read.member(), ShardVersion{read.version()}, read.range()));
  return values;
}

}  // namespace shardkeep
