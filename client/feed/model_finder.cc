#include "client/feed/model_finder.h"

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "common/base/defaults.h"
#include "common/net/credential_flags.h"
#include "common/net/local_secret.h"
#include "common/status.h"

namespace shardkeep {
namespace {

constexpr absl::Duration kCallTimeout = absl::Seconds(2);
// A job that has had no coordinator, or no worker, for so long is taken to have ended.
constexpr absl::Duration kAbsence = absl::Seconds(10);
// A model that is sharded anew exists twice for a while.
constexpr absl::Duration kOverlap = absl::Seconds(5);

}  // namespace

absl::StatusOr<ModelFinder> ModelFinder::Connect(const FeedOptions& options) {
  ModelFinder finder;
  std::string coordinator = kDefaultCoordinator;
  double connect_seconds = 30;
  CredentialFlags given;
  Flags flags("shardkeep", "");
  flags.Add({"--coordinator", "", "SHARDKEEP_COORDINATOR"}, coordinator);
  flags.Add({"--job", "", "SHARDKEEP_JOB"}, finder.job_);
  flags.Add({"--connect-timeout", "", "SHARDKEEP_CONNECT_TIMEOUT"}, connect_seconds, 1.0, 1e6);
  given.AddTo(flags, /*listens=*/false);
  std::vector<std::string> words;
  if (!options.token_file.empty()) words.push_back("--token-file=" + options.token_file);
  SK_RETURN_IF_ERROR(flags.Parse(words));
  if (!options.job.empty()) finder.job_ = options.job;
  finder.model_ = options.model;
  finder.connect_timeout_ = std::min(absl::Seconds(connect_seconds), options.timeout);
  SK_ASSIGN_OR_RETURN(
      const Address address,
      Address::Parse(options.coordinator.empty() ? coordinator : options.coordinator));
  SK_ASSIGN_OR_RETURN(const Credentials credentials,
                      options.credentials ? *options.credentials : given.Load());

  for (const Deadline deadline(finder.connect_timeout_);; absl::SleepFor(absl::Milliseconds(100))) {
    // A coordinator publishes its secret only as it starts.
    LocalSecret::Complete(finder.credentials_ = credentials, address);
    if (!finder.job_.empty()) finder.credentials_ = finder.credentials_.ForReading(finder.job_);
    finder.coordinator_ = std::make_unique<CoordinatorClient>(address, finder.credentials_);
    const absl::StatusOr<v1::FindModelsResponse> response = finder.Ask();
    if (response.ok()) {
      finder.job_ = response->job();
      finder.credentials_ = finder.credentials_.ForReading(finder.job_);
      return finder;
    }
    const absl::Status& failure = response.status();
    const bool is_early = absl::IsNotFound(failure) || absl::IsUnavailable(failure) ||
                          (absl::IsUnauthenticated(failure) && !credentials.any() &&
                           deadline.elapsed() < kCallTimeout);
    if (!is_early) return failure;
    if (deadline.passed()) return Unavailable(failure.message());
    if (options.interrupted && options.interrupted()) return absl::CancelledError("interrupted");
  }
}

absl::StatusOr<v1::FindModelsResponse> ModelFinder::Ask() const {
  v1::FindModelsRequest request;
  request.set_job(job_);
  return coordinator_->Call(request, {.timeout = kCallTimeout, .await_coordinator = false});
}

absl::StatusOr<FoundModel> ModelFinder::Find() {
  const Deadline call(kCallTimeout);
  const absl::StatusOr<v1::FindModelsResponse> response = Ask();
  // A suspended job is silent, whereas the host of one that has ended refuses the call.
  if (!response.ok() && call.passed()) return lasting_ = Aborted("the job does not answer.");
  const auto ended = [&](absl::string_view detail) {
    return absl::OutOfRangeError(absl::StrCat("the job \"", job_, "\" has ended", detail, "."));
  };
  if (absl::IsUnavailable(response.status()) || absl::IsNotFound(response.status())) {
    return Unless(kAbsence, ended(", or its coordinator cannot be reached"));
  }
  SK_RETURN_IF_ERROR(response.status());
  if (response->finished()) return ended("");
  if (!response->has_workers()) return Unless(kAbsence, ended(" without finishing"));
  return Choose(*response);
}

absl::StatusOr<FoundModel> ModelFinder::Choose(const v1::FindModelsResponse& response) {
  std::vector<std::string> names;
  std::vector<FoundModel> matches;
  const std::string in_joint_name = absl::StrReplaceAll(model_, {{"+", "-"}});
  for (const v1::FindModelsResponse::Owners& model : response.models()) {
    std::vector<std::string> parts = {model.name()};
    if (model.joined()) parts = absl::StrSplit(model.name(), '+');
    for (size_t place = 0; place < parts.size(); ++place) {
      names.push_back(parts[place]);
      if (!model_.empty() && parts[place] != (model.joined() ? in_joint_name : model_)) continue;
      matches.push_back({model.id(),
                         model.joined() ? absl::StrCat(place, ".") : "",
                         {model.addresses().begin(), model.addresses().end()}});
    }
  }
  if (names.empty()) return lasting_ = Aborted("the job has no model that is ready.");
  const std::string listed = absl::StrCat("\"", absl::StrJoin(names, "\", \""), "\"");
  if (matches.empty()) {
    return Unless(connect_timeout_, Invalid("the job has no model \"", model_, "\", but only ",
                                            listed, ". Name one of those."));
  }
  if (matches.size() > 1) {
    return Unless(kOverlap, Invalid("the job has several models: ", listed,
                                    ". Name one, and wrap each with a name of its own."));
  }
  if (model_.empty()) model_ = names.front();  // The job may get more models later.
  lasting_ = absl::OkStatus();
  return matches.front();
}

absl::Status ModelFinder::Unless(absl::Duration length, const absl::Status& failure) {
  if (std::exchange(lasting_, failure).code() != failure.code()) since_ = Deadline(length);
  return since_.passed() ? failure : Aborted(failure.message());
}

}  // namespace shardkeep
