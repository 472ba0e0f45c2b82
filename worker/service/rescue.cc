#include "worker/service/rescue.h"

#include <filesystem>
#include <thread>

#include "absl/strings/str_replace.h"
#include "common/base/logging.h"
#include "common/base/paths.h"
#include "common/sharding/wire.h"

namespace shardkeep {
namespace {

using Response = v1::StopResponse;

// A worker answers Peer.Stop after this time at the latest.
constexpr absl::Duration kLongestStopCall = absl::Seconds(1);
// No generation's readers get as far as this, so it admits none but the save.
constexpr uint64_t kGenerationOfTheSave = UINT32_MAX;
constexpr int kLeasesForAWriter = 3;
// How often a save is tried again after a connection has broken, though no worker has died.
constexpr int kMostRetries = 2;
// The save waits so long for an object store that is down.
constexpr absl::Duration kLongestOutage = absl::Minutes(5);

absl::Duration CallTimeout(const Rescue::Order& order) {
  return kLongestStopCall + order.lease / 5;
}

std::string AdviceFor(const v1::RecoveryPolicy& policy) {
  if (!policy.how_to_resume().empty()) return " To resume, " + policy.how_to_resume();
  if (policy.checkpoints()) return " To resume, start the job again.";
  return absl::StrCat(" To resume, give steps() checkpoint_dir=\"", policy.rescue_directory(),
                      "\", and start the job again.");
}

}  // namespace

std::optional<v1::StopOutcome> Rescue::Run(const Order& order) {
  model_.saver.Await();
  const v1::Holdings holdings = model_.lifecycle.Describe();
  {
    const absl::MutexLock lock(&mutex_);
    response_.set_phase(Response::PHASE_STOPPED);
    *response_.mutable_holdings() = holdings;
  }
  // A leader that has failed may have known only one of this worker's two layouts.
  const auto is_final = [&](const std::optional<v1::StopOutcome>& heard) {
    return heard && (heard->saved() || holdings.layouts_size() < 2);
  };
  std::optional<v1::StopOutcome> found;
  for (const auto& [rank, address] : Peers()) {
    if (rank >= options_.rank || is_final(found)) break;
    const std::optional<Response> response = Follow(order, address);
    if (response && response->phase() == Response::PHASE_SUPERSEDED) return std::nullopt;
    found = response && response->has_outcome() ? response->outcome() : outcome();
  }
  if (!is_final(found)) {
    const std::optional<v1::StopOutcome> own = Lead(order);
    // The first failure names the cause. A later leader finds only that the first has gone.
    found = own && !own->saved() ? found.value_or(outcome().value_or(*own)) : own;
  }
  const absl::MutexLock lock(&mutex_);
  if (found) *response_.mutable_outcome() = *found;
  return found;
}

std::map<int, std::string> Rescue::Peers() const {
  std::map<int, std::string> peers;
  for (const auto& [generation, members] : model_.members) {
    if (generation < model_.lifecycle.stored_generation()) continue;
    const PeerGroup& group = members.everyone();
    for (size_t place = 0; place < group.ranks.size(); ++place) {
      peers[group.ranks[place]] = group.addresses[place];
    }
  }
  return peers;
}

v1::StopRequest Rescue::NewRequest(const Order& order) const {
  v1::StopRequest request;
  request.set_job(options_.job);
  request.set_model_id(ToWire(order.model));
  request.set_target(v1::StopRequest::TARGET_JOB);
  request.set_reason(order.reason);
  request.set_layout_generation(model_.members.empty() ? 0 : model_.members.rbegin()->first);
  return request;
}

std::optional<Response> Rescue::Follow(const Order& order, const std::string& address) {
  const v1::StopRequest request = NewRequest(order);
  // The leader gives up on a shard at the timeout.
  absl::Duration silence;
  for (const Deadline deadline(2 * options_.timeout); !deadline.passed();) {
    auto response = peers_.Call(address, request, CallTimeout(order));
    if (response.ok() && response->phase() >= Response::PHASE_ENDED) return *std::move(response);
    // A second leader would remove the first one's draft, so one missed answer is not enough.
    silence = response.ok() ? absl::ZeroDuration() : silence + CallTimeout(order);
    if (!response.ok() && (!absl::IsDeadlineExceeded(response.status()) || silence > order.lease)) {
      break;
    }
    if (outcome() || !order.check().ok()) break;
  }
  return std::nullopt;
}

Rescue::Responses Rescue::CallAll(const Order& order, const v1::StopRequest& request) {
  Responses responses;
  {
    std::vector<std::jthread> calls;
    for (const auto& [rank, address] : Peers()) {
      calls.emplace_back([&, to = address, &response = responses[rank]] {
        response = peers_.Call(to, request, CallTimeout(order));
      });
    }
  }
  return responses;
}

std::optional<v1::StopOutcome> Rescue::Lead(const Order& order) {
  const std::string& directory = order.policy.rescue_directory();
  absl::StatusOr<Saved> saved;
  absl::StatusOr<Saved> fallback;
  std::optional<std::vector<int>> missing;
  const Deadline outage(std::min(kLongestOutage, options_.timeout / 2));
  for (int retries = 0; !saved.ok();) {
    const Survey survey = StopAll(order);
    if (survey.verdict && !survey.verdict->has_outcome()) return std::nullopt;
    if (survey.verdict) return survey.verdict->outcome();
    if (missing && survey.missing.size() <= missing->size()) {
      // No death explains the failure. The fallback comes before any wait for the directory, since
      // a scheduler may soon kill the job.
      if (retries == 0) fallback = SaveFallback(order, survey);
      if (!absl::IsUnavailable(saved.status())) break;
      if (retries++ >= kMostRetries) {
        if (!IsUrl(directory) || outage.passed() || !order.check().ok()) break;
        absl::SleepFor(absl::Seconds(1));
      }
    }
    missing = survey.missing;
    saved = Save(order, survey, directory);
    if (!survey.plan) break;
  }
  if (std::error_code ignored; saved.ok() && fallback.ok()) {
    std::filesystem::remove_all(fallback->written, ignored);
  }
  v1::StopRequest request = NewRequest(order);
  *request.mutable_outcome() = OutcomeOf(order, saved, fallback);
  CallAll(order, request);
  return request.outcome();
}

v1::StopOutcome Rescue::OutcomeOf(const Order& order, const absl::StatusOr<Saved>& saved,
                                  const absl::StatusOr<Saved>& fallback) {
  v1::StopOutcome outcome;
  outcome.set_saved(saved.ok());
  const std::string& directory = order.policy.rescue_directory();
  std::string fate = "could not be saved: " + ToProto(saved.status()).message();
  if (saved.ok()) {
    fate = saved->where;
    if (saved->resumable) outcome.set_advice(AdviceFor(order.policy));
  } else if (fallback.ok()) {
    // A single folder that is copied there would count as older, by its serial number.
    fate = absl::StrCat(fallback->where, " It could not be saved in its own directory: ",
                        ToProto(saved.status()).message(), " Once that is mended, move ", directory,
                        " aside, and copy ", fallback->directory, " to its place.");
    outcome.set_advice(AdviceFor(order.policy));
  }
  outcome.set_summary(absl::StrCat(order.reason, " The job stops. Its state ", fate));
  return outcome;
}

Rescue::Survey Rescue::StopAll(const Order& order) {
  std::map<uint64_t, int> sizes;
  for (const auto& [generation, members] : model_.members) {
    sizes[generation] = members.division().size();
  }
  v1::StopRequest request = NewRequest(order);
  request.set_wants_holdings(true);
  const Deadline deadline(options_.timeout);
  while (true) {
    Survey survey;
    std::map<int, v1::Holdings> holdings;
    bool busy = false;
    bool silent = false;
    for (const auto& [rank, answer] : CallAll(order, request)) {
      const Response response = answer.value_or(Response());
      if (response.phase() == Response::PHASE_SUPERSEDED || response.outcome().saved()) {
        return {.verdict = response};
      }
      if (response.phase() == Response::PHASE_STOPPED) {
        holdings[rank] = response.holdings();
      } else {
        survey.missing.push_back(rank);
      }
      busy = busy || (answer.ok() && response.phase() == Response::PHASE_BUSY);
      silent = silent || absl::IsDeadlineExceeded(answer.status());
    }
    survey.plan = PlanRescue(sizes, holdings);
    // A worker that is slow may have a later commit, or the only copy of a shard.
    const bool early = deadline.elapsed() < order.lease;
    const bool waits = survey.plan ? busy && early : busy || (silent && early);
    if (!waits || deadline.passed() || !order.check().ok()) return survey;
  }
}

absl::StatusOr<Rescue::Saved> Rescue::SaveFallback(const Order& order, const Survey& survey) {
  SK_ASSIGN_OR_RETURN(const std::string directory,
                      WholePath("./shardkeep-" + absl::StrReplaceAll(options_.job, {{"/", "-"}})));
  if (!order.policy.checkpoints() || directory == order.policy.rescue_directory()) {
    return Refused("the first choice was the working directory.");
  }
  SK_ASSIGN_OR_RETURN(Saved saved, Save(order, survey, directory));
  saved.directory = directory;
  LogWarning(order.policy.rescue_directory(), " has failed, so the job's state ", saved.where);
  return saved;
}

absl::StatusOr<Rescue::Saved> Rescue::Save(const Order& order, const Survey& survey,
                                           const std::string& directory) {
  if (!survey.plan) return Unavailable("it is incomplete without ", NameRanks(survey.missing), ".");
  const RescuePlan& plan = *survey.plan;
  int64_t steps = 0;
  CommitId commit{};
  {
    const absl::MutexLock lock(&shards_mutex_);
    SK_ASSIGN_OR_RETURN(const auto own, ShardsAt(plan.layout_generation, plan.commit));
    steps = own->steps();
    commit = model_.lifecycle.last_final();
  }
  if (steps == 0) return Saved{"is that of step 0, so there is nothing to save."};
  if (directory.empty()) return Refused("no directory has been named for it.");
  const std::string saved_in = absl::StrCat("after ", steps, " steps is saved in ");
  DirectSave save(options_, model_.spec, model_.members.at(plan.layout_generation));
  const DirectSave::Newest newest = save.FindNewest(directory);
  // A job that fails again and again right after a resume must not fill the disk with copies.
  const bool unchanged = commit == model_.kept_at && newest.own && newest.steps == steps;
  if (unchanged) return Saved{saved_in + newest.path + ".", /*resumable=*/true};
  // Another job may have trained on from here, or those that take no part may have. This state must
  // not outrank theirs.
  const bool overtaken = order.policy.checkpoints() && newest.steps > steps &&
                         (!newest.own || !survey.missing.empty());
  SK_ASSIGN_OR_RETURN(std::string folder,
                      save.Begin(overtaken ? directory + "/overtaken" : directory, steps));
  SK_ASSIGN_OR_RETURN(const std::string path, WriteAll(order, save, plan, std::move(folder)));
  const std::string note =
      overtaken ? absl::StrCat(", apart from a later checkpoint of ", newest.steps, " steps") : "";
  return Saved{absl::StrCat(saved_in, path, note, "."), /*resumable=*/!overtaken, path};
}

absl::StatusOr<std::string> Rescue::WriteAll(const Order& order, DirectSave& save,
                                             const RescuePlan& plan, std::string folder) {
  // A write takes long, so only pings show that a writer's host has gone.
  PeerClient writers(options_.credentials, kLeasesForAWriter * order.lease);
  auto request = model_.members.at(plan.layout_generation).everyone().New<v1::WriteShardRequest>();
  request.set_layout_generation(plan.layout_generation);
  request.set_commit_id(ToWire(plan.commit));
  request.set_folder(std::move(folder));
  const std::map<int, std::string> addresses = Peers();
  std::vector<absl::StatusOr<v1::WriteShardResponse>> responses(plan.writers.size());
  std::vector<std::jthread> calls;
  for (int place = 0; place < std::ssize(plan.writers); ++place) {
    request.set_place(place);
    calls.emplace_back([&, request, place] {
      responses[place] = writers.Call(addresses.at(plan.writers[place]), request, options_.timeout);
    });
  }
  calls.clear();
  std::vector<std::string> receipts;
  for (int place = 0; place < std::ssize(responses); ++place) {
    const std::string writer = absl::StrCat("rank ", plan.writers[place]);
    SK_RETURN_IF_ERROR(WithContext(writer, responses[place].status()));
    receipts.push_back(responses[place]->receipt());
  }
  return save.Finish(request.folder(), receipts);
}

absl::StatusOr<std::shared_ptr<ShardSet>> Rescue::ShardsAt(uint64_t generation, CommitId commit) {
  SK_ASSIGN_OR_RETURN(const auto state, model_.lifecycle.AtCommit(generation, commit));
  auto shards = std::static_pointer_cast<ShardSet>(state);
  for (Shard* shard : shards->shards()) shard->Drain();
  SK_RETURN_IF_ERROR(options_.backend.device->Poll());
  shards->Open(kGenerationOfTheSave);
  const absl::MutexLock lock(&mutex_);
  *response_.mutable_holdings() = model_.lifecycle.Describe();  // For any later attempt.
  return shards;
}

absl::StatusOr<std::string> Rescue::WriteShard(const v1::WriteShardRequest& request) {
  const absl::MutexLock shards_lock(&shards_mutex_);
  if (const absl::MutexLock lock(&mutex_); response_.phase() != Response::PHASE_STOPPED) {
    return Refused("this worker is not stopping.");
  }
  SK_ASSIGN_OR_RETURN(const auto shards,
                      ShardsAt(request.layout_generation(), CommitId{request.commit_id()}));
  if (std::ranges::count(shards->owners, request.place()) == 0) {
    return Refused("this worker does not hold that shard.");
  }
  return DirectSave(options_, model_.spec, model_.members.at(request.layout_generation()))
      .Write(request.folder(), request.place(),
             request.place() == shards->owners.front() ? shards->own : shards->twin_shard,
             VersionedReader::FirstVersionOf(kGenerationOfTheSave));
}

Response Rescue::Answer(const v1::StopRequest& request) {
  const absl::MutexLock lock(&mutex_);
  if (request.has_outcome()) {
    if (!response_.has_outcome()) *response_.mutable_outcome() = request.outcome();
    return response_;
  }
  const auto there = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return response_.phase() >=
           (request.wants_holdings() ? Response::PHASE_STOPPED : Response::PHASE_ENDED);
  };
  const bool only_asks = request.target() == v1::StopRequest::TARGET_NONE;
  mutex_.AwaitWithTimeout(absl::Condition(&there),
                          only_asks ? absl::ZeroDuration() : kLongestStopCall);
  return response_;
}

void Rescue::End() {
  const absl::MutexLock shards_lock(&shards_mutex_);
  const absl::MutexLock lock(&mutex_);
  response_.set_phase(Response::PHASE_ENDED);
  response_.clear_holdings();
}

std::optional<v1::StopOutcome> Rescue::outcome() const {
  const absl::MutexLock lock(&mutex_);
  return response_.has_outcome() ? std::optional(response_.outcome()) : std::nullopt;
}

}  // namespace shardkeep
