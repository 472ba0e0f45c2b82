#include "client/feed.h"

#include <unistd.h>

#include <algorithm>

#include "client/feed/assembly.h"
#include "common/base/ids.h"
#include "common/base/limits.h"
#include "common/status.h"

namespace shardkeep {
namespace {

void Apply(const TensorUpdate& update, std::string& values) {
  if (!update.indices) {
    values = update.values;
    return;
  }
  const std::vector<int64_t>& indices = *update.indices;
  for (size_t at = 0; at < indices.size(); ++at) {
    const size_t width = update.values.size() / indices.size();
    std::copy_n(&update.values[at * width], width, &values[indices[at] * width]);
  }
}

}  // namespace

struct Feed::State {
  State(FeedOptions chosen, ModelFinder connected)
      : options(std::move(chosen)), finder(std::move(connected)) {}

  // Fails with ABORTED if it is worth trying again.
  absl::Status TryToPin(int64_t min_steps);
  absl::Status FindOwners();
  absl::StatusOr<TensorUpdate> Join(int tensor, std::span<const v1::Patch> patches);

  const FeedOptions options;
  ModelFinder finder;
  const uint64_t reader = RandomId();
  const pid_t process = getpid();
  std::atomic<int64_t> bytes_received = 0;
  std::unique_ptr<Owners> owners = nullptr;
  bool owners_are_in_doubt = true;
  Assembly assembly = {};
  std::vector<uint64_t> layouts = {};  // The digests of those that the assembly is made of.
  bool pinned = false;
  bool has_had_steps = false;
  std::optional<uint64_t> base = std::nullopt;  // The version that the caller has kept.
};

absl::Status Feed::State::FindOwners() {
  SK_ASSIGN_OR_RETURN(FoundModel found, finder.Find());
  if (owners && found.id == owners->model().id && found.addresses == owners->model().addresses &&
      found.prefix == owners->model().prefix) {
    return absl::OkStatus();
  }
  if (owners && found.id != owners->model().id) base.reset();
  owners = std::make_unique<Owners>(finder, reader, std::move(found), bytes_received);
  layouts.clear();
  return absl::OkStatus();
}

absl::Status Feed::State::TryToPin(int64_t min_steps) {
  // Training goes on without a coordinator, and so does a feed.
  absl::Status found = owners_are_in_doubt ? FindOwners() : absl::OkStatus();
  if (!found.ok() && !(owners && absl::IsAborted(found))) return found;
  owners_are_in_doubt = true;
  const absl::StatusOr<bool> aligned = owners->Pin(min_steps);
  if (!aligned.ok()) return found.ok() ? aligned.status() : found;
  owners_are_in_doubt = false;
  if (!*aligned) {
    // The model may have ended, and the job have another of its name.
    if (const absl::Status again = FindOwners(); !again.ok() && !absl::IsAborted(again))
      return again;
    return Aborted("the job has not completed ",
                   min_steps > 1 ? absl::StrCat(min_steps, " steps") : "a step",
                   ". A step is complete once its iteration has ended, or in a plain loop once ",
                   "all optimizers have stepped that did so in the step before.");
  }
  std::vector<uint64_t> digests;
  for (const v1::PinResponse& pin : owners->pins()) digests.push_back(pin.layout_digest());
  if (digests == layouts) return absl::OkStatus();
  SK_ASSIGN_OR_RETURN(assembly, Assembly::Make(owners->pins(), owners->model().prefix));
  layouts = std::move(digests);
  return absl::OkStatus();
}

absl::StatusOr<TensorUpdate> Feed::State::Join(int tensor, std::span<const v1::Patch> patches) {
  SK_ASSIGN_OR_RETURN(std::optional<TensorUpdate> update, assembly.Join(tensor, patches));
  if (!update) {
    SK_ASSIGN_OR_RETURN(const auto whole, owners->Pull(assembly.RunsOf(tensor), std::nullopt));
    SK_ASSIGN_OR_RETURN(update, assembly.Join(tensor, whole));
  }
  if (!update) return absl::InternalError("a worker has not sent a whole run.");
  return *std::move(update);
}

absl::StatusOr<std::unique_ptr<Feed>> Feed::Subscribe(const FeedOptions& options) {
  SK_ASSIGN_OR_RETURN(ModelFinder finder, ModelFinder::Connect(options));
  return std::unique_ptr<Feed>(new Feed(std::make_unique<State>(options, std::move(finder))));
}

Feed::Feed(std::unique_ptr<State> state) : state_(std::move(state)) {}

Feed::~Feed() {
  if (getpid() != state_->process) {
    std::ignore = state_.release();  // A forked child has none of the threads that gRPC needs.
  } else if (state_->owners) {
    state_->owners->Unpin(/*keeps=*/false, /*leaves=*/true);
  }
}

absl::StatusOr<int64_t> Feed::Pin(int64_t min_steps) {
  State& state = *state_;
  if (getpid() != state.process) return Refused("a feed does not survive a fork. Subscribe anew.");
  state.pinned = false;
  // A job that starts again has random weights, until it has loaded its checkpoint.
  if (state.has_had_steps) min_steps = std::max<int64_t>(min_steps, 1);
  for (const Deadline deadline(state.options.timeout);; absl::SleepFor(absl::Milliseconds(50))) {
    absl::Status status = state.TryToPin(min_steps);
    if (status.ok()) break;
    if (!absl::IsAborted(status)) return status;
    if (deadline.passed()) {
      return TimedOut("no weights have come within ", absl::FormatDuration(deadline.length()), ": ",
                      status.message());
    }
    if (state.options.interrupted && state.options.interrupted()) {
      return absl::CancelledError("interrupted");
    }
  }
  const int64_t steps = state.owners->pins().front().steps();
  state.pinned = true;
  state.has_had_steps = steps > 0;
  return steps;
}

const std::vector<FeedTensor>& Feed::tensors() const { return state_->assembly.tensors(); }

absl::StatusOr<std::vector<TensorUpdate>> Feed::Read(int first, Wanted wanted, int64_t most_bytes) {
  State& state = *state_;
  if (!state.pinned) return Refused("no commit is pinned. Call Pin first.");
  SK_RETURN_IF_ERROR(CheckIndex("a tensor", first, tensors().size()));
  std::vector<Owners::RunId> runs;
  int end = first;
  for (int64_t bytes = 0; end < std::ssize(tensors()); ++end) {
    bytes += tensors()[end].bytes;
    if (bytes > most_bytes && end > first) break;
    std::ranges::copy(state.assembly.RunsOf(end), std::back_inserter(runs));
  }
  SK_ASSIGN_OR_RETURN(
      const std::vector<v1::Patch> patches,
      state.owners->Pull(runs, wanted == Wanted::kChanges ? state.base : std::nullopt));
  std::vector<TensorUpdate> updates;
  std::span<const v1::Patch> rest = patches;
  for (int tensor = first; tensor < end; ++tensor) {
    const size_t count = state.assembly.RunsOf(tensor).size();
    SK_ASSIGN_OR_RETURN(updates.emplace_back(), state.Join(tensor, rest.first(count)));
    rest = rest.subspan(count);
  }
  return updates;
}

void Feed::Unpin(bool keeps) {
  if (!std::exchange(state_->pinned, false)) return;
  if (keeps) state_->base = state_->owners->pins().front().version();
  state_->owners->Unpin(keeps, /*leaves=*/false);
}

absl::StatusOr<int64_t> Feed::Pull(Weights& weights, int64_t min_steps) {
  const auto is_held = [&](const FeedTensor& tensor) {
    return std::ranges::all_of(tensor.names, [&](const std::string& name) {
      return weights.contains(name) && std::ssize(weights[name]) == tensor.bytes;
    });
  };
  for (const Deadline deadline(state_->options.timeout);;) {
    SK_ASSIGN_OR_RETURN(const int64_t steps, Pin(min_steps));
    const Wanted wanted = std::ranges::all_of(tensors(), is_held) ? Wanted::kChanges : Wanted::kAll;
    std::vector<TensorUpdate> updates;
    absl::Status status;
    while (status.ok() && updates.size() < tensors().size()) {
      auto more = Read(static_cast<int>(updates.size()), wanted);
      status = more.status();
      if (status.ok()) std::ranges::move(*more, std::back_inserter(updates));
    }
    Unpin(/*keeps=*/status.ok());
    if (absl::IsAborted(status) && !deadline.passed()) continue;
    SK_RETURN_IF_ERROR(status);
    Weights before = std::exchange(weights, {});
    for (const TensorUpdate& update : updates) {
      for (const std::string& name : tensors()[update.tensor].names) {
        Apply(update, weights[name] = std::move(before[name]));
      }
    }
    return steps;
  }
}

bool Feed::has_buffers() const { return state_->owners && state_->owners->pins()[0].has_buffers(); }

int64_t Feed::bytes_received() const { return state_->bytes_received; }

}  // namespace shardkeep
