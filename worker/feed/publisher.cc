#include "worker/feed/publisher.h"

#include <set>

#include "common/base/limits.h"
#include "common/status.h"

namespace shardkeep {
namespace {

constexpr absl::Duration kLongestPin = absl::Seconds(1);
constexpr absl::Duration kWaitWhileExposed = absl::Seconds(2);
// A subscriber that has not pulled for so long may lose its pin to others.
constexpr absl::Duration kStalled = absl::Seconds(5);

Publication::Bitmap Union(Publication::Bitmap first, const Publication::Bitmap& second) {
  for (size_t word = 0; word < second.size(); ++word) first[word] |= second[word];
  return first;
}

}  // namespace

Publisher::~Publisher() {
  telemetry_.feed.readers -= counted_readers_;
  telemetry_.feed.memory_bytes -= counted_bytes_;
}

void Publisher::Offer(Publication::Source source, bool exposed) {
  const absl::MutexLock lock(&mutex_);
  present_ = source.version;
  offer_ = std::move(source);
  exposed_ = exposed;
  Trim();
  changed_.SignalAll();
}

std::shared_ptr<Publication> Publisher::CloseOffer() {
  const absl::MutexLock lock(&mutex_);
  if (std::exchange(offer_, std::nullopt)) present_ = Next(present_);
  return copying_;
}

void Publisher::Withdraw() {
  if (const auto copying = CloseOffer()) copying->CopyWeights().IgnoreError();
}

void Publisher::Abandon() {
  if (const auto copying = CloseOffer()) copying->Abandon();
}

bool Publisher::has_readers() const {
  const absl::MutexLock lock(&mutex_);
  return !readers_.empty();
}

absl::StatusOr<v1::PinResponse> Publisher::Pin(const v1::PinRequest& request) {
  const uint64_t id = request.subscription().reader();
  const absl::MutexLock lock(&mutex_);
  if (readers_.size() >= kMostReaders && !readers_.contains(id)) {
    return Exhausted("the job has ", kMostReaders, " subscribers already. Close some.");
  }
  const ShardVersion earliest =
      request.has_at_least() ? ShardVersion{request.at_least()} : present_;
  for (const Deadline deadline(kLongestPin);;) {
    Reader& reader = readers_[id];
    reader = {.since = reader.since, .base = reader.base};
    const bool has_waited = reader.since.elapsed() > kWaitWhileExposed;
    for (auto at = publications_.lower_bound(earliest); at != publications_.end(); ++at) {
      if (at->second->steps >= request.min_steps()) return Hold(*at->second, request);
    }
    Trim();
    if (offer_ && !copying_ && offer_->version >= earliest &&
        offer_->steps >= request.min_steps() && (!exposed_ || has_waited) && MakeRoom()) {
      SK_RETURN_IF_ERROR(Publish());
    } else if (changed_.WaitWithTimeout(&mutex_, deadline.left()) || deadline.passed()) {
      return v1::PinResponse();
    }
  }
}

v1::PinResponse Publisher::Hold(const Publication& publication, const v1::PinRequest& request) {
  readers_[request.subscription().reader()].pinned = publication.version;
  if (publication.version == publications_.rbegin()->first) {
    changes_.try_emplace(publication.version, std::make_shared<Publication::Bitmap>());
  }
  Trim();
  v1::PinResponse response;
  response.set_version(ToWire(publication.version));
  response.set_steps(publication.steps);
  response.set_members(publication.members);
  response.set_has_buffers(publication.has_buffers);
  response.set_layout_digest(publication.layout_digest());
  if (request.known_layout() != publication.layout_digest()) {
    *response.mutable_layout() = publication.layout();
  }
  return response;
}

absl::Status Publisher::Publish() {
  const auto next = copying_ = std::make_shared<Publication>(*offer_, std::move(spare_));
  auto last = publications_.empty() ? nullptr : publications_.rbegin()->second;
  auto changes = changes_;
  mutex_.Unlock();
  absl::Status status = next->Complete();
  if (status.ok() && last && last->layout_digest() == next->layout_digest()) {
    const auto fresh = std::make_shared<const Publication::Bitmap>(next->ChangesSince(*last));
    for (auto& [base, changed] : changes) {
      changed =
          changed->empty() ? fresh : std::make_shared<Publication::Bitmap>(Union(*fresh, *changed));
    }
    changes.try_emplace(last->version, fresh);  // It may be pinned for the first time meanwhile.
  } else {
    changes.clear();
  }
  last = nullptr;
  mutex_.Lock();
  if (status.ok()) {
    publications_[next->version] = next;
    changes_ = std::move(changes);
  }
  copying_ = nullptr;
  changed_.SignalAll();
  return status;
}

bool Publisher::MakeRoom() {
  if (publications_.size() < kMostPublications) return true;
  for (auto& [id, reader] : readers_) {
    if (!reader.pinned || reader.heard.elapsed() < kStalled) continue;
    reader.pinned.reset();
    ++telemetry_.feed.dropped;
  }
  Trim();
  return publications_.size() < kMostPublications;
}

void Publisher::Trim() {
  const auto is_silent = [&](const auto& entry) { return entry.second.heard.elapsed() > timeout_; };
  telemetry_.feed.dropped += static_cast<int64_t>(std::erase_if(readers_, is_silent));
  std::set<ShardVersion> pinned;
  std::set<ShardVersion> bases;
  for (const auto& [id, reader] : readers_) {
    if (reader.pinned) pinned.insert(*reader.pinned);
    if (reader.base) bases.insert(*reader.base);
  }
  std::erase_if(changes_, [&](const auto& entry) {
    return !pinned.contains(entry.first) && !bases.contains(entry.first);
  });
  while (changes_.size() > kMostBases) changes_.erase(changes_.begin());
  if (!readers_.empty() && !publications_.empty()) pinned.insert(publications_.rbegin()->first);
  std::erase_if(publications_, [&](const auto& entry) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    if (pinned.contains(entry.first)) return false;
    if (entry.second.use_count() == 1) spare_ = entry.second->TakeMemory();
    return true;
  });
  if (readers_.empty()) spare_ = nullptr;

  int64_t bytes = spare_ ? std::ssize(spare_->bytes()) : 0;
  for (const auto& [version, publication] : publications_) bytes += publication->bytes();
  for (const auto& [base, changed] : changes_) bytes += std::span(*changed).size_bytes();
  telemetry_.feed.memory_bytes += bytes - std::exchange(counted_bytes_, bytes);
  const int64_t count = std::ssize(readers_);
  telemetry_.feed.readers += count - std::exchange(counted_readers_, count);
}

absl::StatusOr<v1::PullResponse> Publisher::Pull(const v1::PullRequest& request) {
  std::shared_ptr<const Publication> publication;
  std::shared_ptr<const Publication::Bitmap> changed;
  {
    const absl::MutexLock lock(&mutex_);
    const auto found = readers_.find(request.subscription().reader());
    if (found == readers_.end() || found->second.pinned != ShardVersion{request.version()}) {
      return Aborted("the subscriber was too slow, and has been dropped. Pull again.");
    }
    Reader& reader = found->second;
    reader.heard = Deadline(absl::ZeroDuration());
    publication = publications_.at(*reader.pinned);
    // A base's bitmap covers all later publications, which then have one layout.
    if (request.has_base() && reader.base == ShardVersion{request.base()} &&
        *reader.base <= *reader.pinned && changes_.contains(*reader.base)) {
      changed = changes_.at(*reader.base);
    }
  }
  v1::PullResponse response;
  int64_t bytes = 0;
  for (const int run : request.runs()) {
    SK_RETURN_IF_ERROR(CheckIndex("a run", run, publication->layout().runs_size()));
    bytes += (*response.add_patches() = publication->PatchFor(run, changed.get())).ByteSizeLong();
    SK_RETURN_IF_ERROR(CheckRange("the size of a pull", bytes, 0, kMaxMessageBytes));
  }
  telemetry_.feed.sent_bytes += bytes;
  return response;
}

void Publisher::Unpin(const v1::UnpinRequest& request) {
  const absl::MutexLock lock(&mutex_);
  const auto found = readers_.find(request.subscription().reader());
  if (found == readers_.end()) return;
  const std::optional<ShardVersion> pinned = std::exchange(found->second.pinned, std::nullopt);
  if (request.keeps()) found->second.base = pinned;
  if (pinned) ++telemetry_.feed.pulls;
  if (request.leaves()) readers_.erase(found);
  Trim();
  changed_.SignalAll();
}

}  // namespace shardkeep
