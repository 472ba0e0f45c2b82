// swarm COORDINATOR WORKERS: times how that many simulated workers form a group for a model of 70B
// parameters, re-form after a loss, and vote. It prints JSON, and bench/scale.py runs it.
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "bench/swarm/crowd.h"
#include "bench/swarm/simulated_worker.h"
#include "bench/swarm/votes.h"
#include "common/base/daemon.h"
#include "common/sharding/layout.h"
#include "common/sharding/plan.h"
#include "common/sharding/wire.h"
#include "common/status.h"
#include "worker/peers/vote_tree.h"

namespace shardkeep {
namespace {

// The shapes of Llama 3 70B.
ModelSpec LargeModel() {
  constexpr int64_t kWidth = 8192;
  constexpr int64_t kKeys = 1024;
  constexpr int64_t kInner = 28672;
  constexpr int64_t kVocabulary = 128256;
  constexpr int kLayers = 80;
  ModelSpec spec{.name = "70B", .level = Level::kPGOs, .device = DeviceKind::kCuda};
  const auto add = [&](const std::string& name, std::vector<int64_t> shape) {
    spec.tensors.push_back({name + ".weight", std::move(shape), DType::kBFloat16});
  };
  add("model.embed_tokens", {kVocabulary, kWidth});
  for (int layer = 0; layer < kLayers; ++layer) {
    const std::string in = absl::StrCat("model.layers.", layer, ".");
    add(in + "self_attn.q_proj", {kWidth, kWidth});
    add(in + "self_attn.k_proj", {kKeys, kWidth});
    add(in + "self_attn.v_proj", {kKeys, kWidth});
    add(in + "self_attn.o_proj", {kWidth, kWidth});
    add(in + "mlp.gate_proj", {kInner, kWidth});
    add(in + "mlp.up_proj", {kInner, kWidth});
    add(in + "mlp.down_proj", {kWidth, kInner});
    add(in + "input_layernorm", {kWidth});
    add(in + "post_attention_layernorm", {kWidth});
  }
  add("model.norm", {kWidth});
  add("lm_head", {kVocabulary, kWidth});
  return spec;
}

// Every survivor must have the same layout, of all survivors, each with a twin.
absl::Status CheckLayouts(std::span<const std::unique_ptr<SimulatedWorker>> survivors) {
  const v1::Layout& first = survivors.front()->layout();
  bool right = first.holders_size() == std::ssize(survivors);
  for (int place = 0; place < first.holders_size(); ++place)
    right &= TwinOf(first, place).has_value();
  for (const auto& worker : survivors) {
    right &= worker->layout().SerializeAsString() == first.SerializeAsString();
  }
  return right ? absl::OkStatus() : absl::InternalError("the survivors' layout is wrong");
}

absl::Status Measure(const std::string& address, int count) {
  SK_ASSIGN_OR_RETURN(const Address coordinator, Address::Parse(address));
  const ModelSpec model = LargeModel();
  const v1::ModelSpec spec = ToProto(model);
  SK_ASSIGN_OR_RETURN(const Plan plan, Plan::Make(model, count));
  const uint64_t plan_digest = plan.digest();
  SK_ASSIGN_OR_RETURN(const double one_level, TimeVote(1 + VoteTree::kFanOut, 200));
  SK_ASSIGN_OR_RETURN(const double vote, TimeVote(count, 10));

  std::vector<std::unique_ptr<SimulatedWorker>> workers(count);
  const double form = AllAtOnce(count, [&](int rank) {
    workers[rank] = std::make_unique<SimulatedWorker>(rank, count);
    SK_RETURN_IF_ERROR(workers[rank]->Register(coordinator));
    return workers[rank]->Open(spec, plan_digest);
  });
  const double keep = AllAtOnce(count, [&](int rank) { return workers[rank]->Keep(); });
  const double reform = AllAtOnce(count, [&](int rank) {
    if (rank > 0) return workers[rank]->Outlive();
    workers[rank]->Stop();
    return absl::OkStatus();
  });
  SK_RETURN_IF_ERROR(CheckLayouts(std::span(workers).subspan(1)));
  absl::PrintF(R"({"form": %g, "keep": %g, "reform": %g, "vote": %g, "one_level": %g})"
               "\n",
               form, keep, reform, vote, one_level);
  AllAtOnce(count, [&](int rank) {
    workers[rank]->Stop();
    return absl::OkStatus();
  });
  return absl::OkStatus();
}

}  // namespace
}  // namespace shardkeep

int main(int argc, char** argv) {
  int workers = 0;
  if (argc != 3 || !absl::SimpleAtoi(argv[2], &workers) || workers < 3) {
    shardkeep::Require(shardkeep::Invalid("give COORDINATOR, and 3 or more WORKERS"));
  }
  shardkeep::PrepareForManyCallers();
  shardkeep::Require(shardkeep::Measure(argv[1], workers));
  return 0;
}
