#include "worker/state/shard.h"

#include "worker/state/state_runs.h"

namespace shardkeep {

absl::StatusOr<std::shared_ptr<Shard>> Shard::Create(Plan plan, int member, ShardStore::Role role,
                                                     const WorkerOptions& options,
                                                     Telemetry& telemetry,
                                                     const SharedArena& arena) {
  Device& device = *options.backend.device;
  std::shared_ptr<Shard> shard(new Shard(device));
  SK_ASSIGN_OR_RETURN(shard->store_,
                      ShardStore::Create(std::move(plan), member, role, options, telemetry, arena));
  SK_ASSIGN_OR_RETURN(shard->reader_, VersionedReader::Create(*shard->store_, device));
  shard->pending_writes_.emplace(*shard->store_, *shard->reader_);
  SK_ASSIGN_OR_RETURN(shard->updater_,
                      Updater::Create(*shard->store_, device, {telemetry.timeline, options.delays},
                                      role == ShardStore::Role::kOwner ? kUpdate : kReplicate));
  shard->restore_point_.emplace(*shard->store_, *shard->updater_);
  return shard;
}

Shard::~Shard() {
  if (updater_) Drain();
}

absl::Status Shard::UsePrivateWeights() {
  if (differences_) return absl::OkStatus();
  const Plan& plan = store_->plan();
  SK_RETURN_IF_ERROR(store_->AllocatePrivateWeights());
  SK_ASSIGN_OR_RETURN(HostBridge bridge, HostBridge::Create(device_, *stream_));
  bridge_.emplace(std::move(bridge));
  SK_ASSIGN_OR_RETURN(differences_,
                      device_.Allocate(plan.bucket_count() * int64_t{sizeof(int32_t)}));
  return absl::OkStatus();
}

void Shard::TakeArenaWeights() {
  for (int bucket = 0; bucket < store_->plan().bucket_count(); ++bucket) {
    if (const auto& weights = store_->slice(bucket).weights) {
      stream_->Copy({store_->ArenaWeights(bucket), weights->bytes().size()},
                    weights->as<std::byte>());
    }
  }
  stream_->Drain();
}

void Shard::UseArenaWeights() {
  store_->FreePrivateWeights();
  differences_ = nullptr;
}

absl::Status Shard::FindTrainerWrites() {
  const Plan& plan = store_->plan();
  std::vector<CompareTask> tasks;
  for (int bucket = 0; bucket < plan.bucket_count(); ++bucket) {
    const auto& weights = store_->slice(bucket).weights;
    if (!weights) continue;
    tasks.push_back({weights->as<uint64_t>(),
                     reinterpret_cast<const uint64_t*>(store_->ArenaWeights(bucket)),
                     plan.buckets()[bucket].slice_bytes() / int64_t{sizeof(uint64_t)},
                     differences_->as<int32_t>() + bucket});
  }
  if (tasks.empty()) return absl::OkStatus();
  std::vector<int32_t> differs(plan.bucket_count());
  const std::span<std::byte> flags = std::as_writable_bytes(std::span(differs));
  SK_RETURN_IF_ERROR(bridge_->Upload(flags, differences_->as<std::byte>()));
  stream_->Compare(std::move(tasks));
  SK_RETURN_IF_ERROR(bridge_->Download(differences_->bytes().first(flags.size()), flags.data()));

  for (int bucket = 0; bucket < plan.bucket_count(); ++bucket) {
    if (differs[bucket] == 0) continue;
    const Bucket& layout = plan.buckets()[bucket];
    const int64_t width = SizeOf(layout.dtype);
    for (const v1::Range& range : Cut(v1::Range::ARRAY_WEIGHTS, bucket, 0, layout.slice_elements)) {
      v1::Write write;
      *write.mutable_range() = range;
      std::string& values = *write.mutable_values();
      values.resize(range.count() * width);
      SK_RETURN_IF_ERROR(
          bridge_->Download({store_->ArenaWeights(bucket) + range.offset() * width, values.size()},
                            reinterpret_cast<std::byte*>(values.data())));
      SK_RETURN_IF_ERROR(pending_writes_->Propose(std::move(write)));
    }
  }
  return absl::OkStatus();
}

absl::Status Shard::Prepare(const v1::Step& step, SyncHeader& totals, ShardStore::Progress next) {
  auto own_step = std::make_unique<v1::Step>(step);
  SK_RETURN_IF_ERROR(pending_writes_->Reserve());
  SK_ASSIGN_OR_RETURN(Updater::Prepared update, updater_->Prepare(*own_step, totals));
  if (!update.finite) update = {.finite = false};
  if (!next.exact) {
    std::set<int> changing = pending_writes_->Buckets();
    changing.insert(update.buckets.begin(), update.buckets.end());
    SK_RETURN_IF_ERROR(restore_point_->Reserve(changing));
  }
  pending_ = {std::move(own_step), std::move(update), std::move(next)};
  return absl::OkStatus();
}

std::vector<int> Shard::ChangingBuckets() const {
  if (pending_->step->kind() != v1::Step::KIND_LOAD) return pending_->update.buckets;
  std::vector<int> buckets;
  for (int bucket = 0; bucket < store_->plan().bucket_count(); ++bucket) {
    if (store_->plan().buckets()[bucket].dtype != DType::kByte) buckets.push_back(bucket);
  }
  return buckets;
}

absl::Status Shard::Apply(const Publisher& publish, std::function<void()> done) {
  if (!pending_) return absl::InternalError("a commit was not prepared here.");
  const bool early = !pending_->next.exact;
  early ? restore_point_->Begin() : restore_point_->Release();
  // Writes are not ordered with the updater's streams.
  const std::set<int> written = early ? pending_writes_->Buckets() : std::set<int>();
  for (const int bucket : written) restore_point_->Preserve(bucket);
  if (!written.empty()) Drain();
  SK_RETURN_IF_ERROR(pending_writes_->Apply());
  const bool updates = pending_->step->kind() != v1::Step::KIND_LOAD;
  std::vector<int> buckets = ChangingBuckets();
  // A twin's gradients are next written during backward, which begins with the last buckets.
  if (store_->on_host()) std::ranges::reverse(buckets);
  for (const int bucket : buckets) {
    if (early) restore_point_->Preserve(bucket);
    auto event = updates ? updater_->Update(pending_->update, bucket) : updater_->Publish(bucket);
    if (publish) publish(bucket, std::move(event));
  }
  store_->progress() = std::move(pending_->next);
  applied_ = updater_->Conclude(
      pending_->update, done ? std::move(done) : [] {});
  pending_.reset();
  return absl::OkStatus();
}

int64_t Shard::final_steps() const {
  return restore_point_->progress() ? restore_point_->progress()->steps : store_->progress().steps;
}

absl::Status Shard::Evacuate() {
  restore_point_->Free();
  return reader_->Evacuate();
}

void Shard::Withdraw() {
  pending_.reset();
  pending_writes_->Withdraw();
}

}  // namespace shardkeep
