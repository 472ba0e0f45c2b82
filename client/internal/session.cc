#include "client/session.h"

#include <unistd.h>

#include <numeric>

#include "absl/strings/numbers.h"
#include "client/internal/connection.h"
#include "client/internal/resharder.h"
#include "common/base/limits.h"
#include "common/sharding/wire.h"
#include "common/status.h"

namespace shardkeep {

struct Session::State {
  // Sends a request to the worker itself, and waits for its answer.
  absl::StatusOr<v1::WorkerMessage> Ask(v1::TrainerMessage request) {
    const absl::MutexLock lock(&mutex);
    std::optional<uint64_t> number;
    if (request.has_collect()) {
      v1::Collect& collect = *request.mutable_collect();
      number = (collect.in_step() ? in_steps[collect.generation()] : in_script)++;
      collect.set_number(*number);
    }
    const auto inbox = connection->Listen(0);
    connection->Send(0, std::move(request));
    const Deadline deadline = connection->NewDeadline();
    while (true) {
      SK_ASSIGN_OR_RETURN(auto answer, connection->Receive(*inbox, deadline));
      // Skip the answers to earlier calls that were interrupted.
      if (answer.has_collected() ? answer.collected().number() == number : !number) return answer;
    }
  }

  std::shared_ptr<Connection> connection;
  absl::Mutex mutex;
  // These count the AllGather calls outside steps, and those inside the steps of each generation.
  uint64_t in_script ABSL_GUARDED_BY(mutex) = 0;
  std::map<uint64_t, uint64_t> in_steps ABSL_GUARDED_BY(mutex);
  absl::Mutex reshard_mutex;
  Resharder resharder ABSL_GUARDED_BY(reshard_mutex);
};

absl::StatusOr<std::unique_ptr<Session>> Session::Connect(const SessionOptions& options) {
  auto state = std::make_unique<State>();
  SK_ASSIGN_OR_RETURN(state->connection, Connection::Open(options));
  v1::TrainerMessage hello;
  hello.mutable_hello()->set_pid(getpid());
  const char* const started_in = std::getenv("SHARDKEEP_RESTART_EPOCH");
  if (uint64_t epoch = 0; started_in != nullptr && absl::SimpleAtoi(started_in, &epoch)) {
    hello.mutable_hello()->set_restart_epoch(epoch);
  }
  hello.mutable_hello()->set_was_spare(std::getenv("SHARDKEEP_WAS_SPARE") != nullptr);
  SK_RETURN_IF_ERROR(state->Ask(std::move(hello)).status());
  return std::unique_ptr<Session>(new Session(std::move(state)));
}

Session::Session(std::unique_ptr<State> state) : state_(std::move(state)) {}

Session::~Session() { Close(); }

const std::string& Session::coordinator() const {
  return state_->connection->worker().coordinator();
}
const std::string& Session::job() const { return state_->connection->worker().job(); }

const std::string& Session::device() const { return state_->connection->worker().device(); }

int Session::device_index() const { return state_->connection->device().info().index; }

int Session::rank() const { return state_->connection->place().rank; }

int Session::world_size() const { return state_->connection->place().world_size; }

absl::StatusOr<std::unique_ptr<Model>> Session::Open(const ModelSpec& spec, std::vector<int> group,
                                                     void* stream) {
  return OpenPart(spec, {.step_group = std::move(group)}, stream);
}

absl::StatusOr<std::unique_ptr<Model>> Session::OpenPart(const ModelSpec& spec,
                                                         Arrangement arrangement, void* stream) {
  if (std::vector<int>& all = arrangement.step_group; all.empty()) {
    all.resize(world_size());
    std::iota(all.begin(), all.end(), 0);
  }
  return Model::Open(state_->connection, spec, arrangement, stream);
}

absl::Status Session::Reshard(const Resharding& resharding, const void* source, void* target,
                              void* stream) {
  const absl::MutexLock lock(&state_->reshard_mutex);
  return state_->resharder.Run(state_->connection, resharding, source, target, stream);
}

absl::Status Session::Record(int64_t samples, int64_t tokens, std::optional<double> loss) {
  SK_RETURN_IF_ERROR(CheckRange("samples", samples, 0, kMaxElements));
  SK_RETURN_IF_ERROR(CheckRange("tokens", tokens, 0, kMaxElements));
  v1::TrainerMessage message;
  v1::Record& record = *message.mutable_record();
  record.set_samples(samples);
  record.set_tokens(tokens);
  if (loss) record.set_loss(*loss);
  state_->connection->Send(0, std::move(message));
  return absl::OkStatus();
}

absl::StatusOr<std::vector<StageStats>> Session::Stats() {
  v1::TrainerMessage request;
  request.mutable_get_stats();
  SK_ASSIGN_OR_RETURN(const auto answer, state_->Ask(std::move(request)));
  std::vector<StageStats> stages;
  for (const v1::Stats::Stage& stage : answer.stats().stages()) {
    stages.push_back({stage.name(), stage.busy_seconds(), stage.exposed_seconds(),
                      stage.peer_wait_seconds(), stage.bytes()});
  }
  return stages;
}

absl::StatusOr<std::vector<std::string>> Session::AllGather(std::string value, bool in_step) {
  const Connection::Place place = state_->connection->place();
  SK_RETURN_IF_ERROR(CheckRange("the bytes of a rank's part in a collective", std::ssize(value), 0,
                                kMaxCollectiveBytes / place.world_size));
  v1::TrainerMessage request;
  v1::Collect& collect = *request.mutable_collect();
  collect.set_value(std::move(value));
  collect.set_in_step(in_step);
  if (in_step) collect.set_generation(place.generation);
  SK_ASSIGN_OR_RETURN(const auto answer, state_->Ask(std::move(request)));
  if (answer.collected().has_error()) return FromProto(answer.collected().error());
  return std::vector(answer.collected().values().begin(), answer.collected().values().end());
}

uint64_t Session::all_gather_count() const {
  const absl::MutexLock lock(&state_->mutex);
  return state_->in_script;
}

void Session::SetAllGatherCount(uint64_t count) {
  const absl::MutexLock lock(&state_->mutex);
  state_->in_script = count;
}

void Session::Close() { End(Ending::kFinished, "").IgnoreError(); }

void Session::Abandon() { End(Ending::kCrashed, "").IgnoreError(); }

absl::Status Session::End(Ending ending, const std::string& reason) {
  return state_->connection->Close(ending, reason);
}

void Session::HoldModels() { state_->connection->HoldModels(); }

int Session::kept_models() const { return state_->connection->worker().kept_models(); }

bool Session::embedded() const { return state_->connection->handoff() != nullptr; }

}  // namespace shardkeep
