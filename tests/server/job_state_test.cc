#include "server/job_state.h"

#include "common/sharding/wire.h"
#include "tests/support/expect.h"

namespace shardkeep {
namespace {

constexpr absl::Duration kLease = absl::Seconds(10);
constexpr int kWorldSize = 3;

class JobStateTest : public testing::Test {
 protected:
  JobStateTest() {
    state_.emplace(Must(JobState::NewRecord("job", kWorldSize)), kLease);
    for (int rank = 0; rank < kWorldSize; ++rank) Must(Register(rank, rank + 1));
  }

  template <typename Request>
  Request From(int rank) {
    Request request;
    request.mutable_caller()->set_job("job");
    request.mutable_caller()->set_rank(rank);
    request.mutable_caller()->set_incarnation(rank + 1);
    return request;
  }

  // Rank 2 is on a host of its own.
  absl::StatusOr<v1::RegisterResponse> Register(int rank, uint64_t incarnation) {
    auto request = From<v1::RegisterRequest>(rank);
    request.mutable_caller()->set_incarnation(incarnation);
    request.set_world_size(kWorldSize);
    request.mutable_worker()->set_host_id(rank < 2 ? "a" : "b");
    request.mutable_worker()->add_transports(v1::TRANSPORT_SHM);
    request.mutable_worker()->add_transports(v1::TRANSPORT_GLOO);
    return state_->Apply(request);
  }

  absl::StatusOr<v1::OfferModelResponse> Offer(int rank, const std::vector<int>& group,
                                               int64_t elements = 100) {
    auto request = From<v1::OfferModelRequest>(rank);
    request.mutable_group()->Add(group.begin(), group.end());
    request.set_offer_id(group.size());
    *request.mutable_spec() = ToProto(ModelSpec{.tensors = {{"w", {elements}}}});
    return state_->Apply(request);
  }

  absl::Status Answer(int rank, const v1::ModelRef& model, const absl::Status& refusal = {}) {
    auto request = From<v1::AnswerPlanRequest>(rank);
    *request.mutable_model() = model;
    if (!refusal.ok()) *request.mutable_refusal() = ToProto(refusal);
    return state_->Apply(request).status();
  }

  v1::OfferModelResponse Propose(const std::vector<int>& group) {
    for (const int rank : group) Offer(rank, group).IgnoreError();
    return Must(Offer(group[0], group));
  }

  v1::ModelRef Start(const std::vector<int>& group) {
    v1::ModelRef model = Propose(group).model();
    for (const int rank : group) Answer(rank, model).IgnoreError();
    return model;
  }

  v1::ModelView Beat(int rank, const v1::ModelRef& model) {
    auto request = From<v1::HeartbeatRequest>(rank);
    request.add_model_ids(model.id());
    return Must(state_->Apply(request)).models(0);
  }

  void Restart() { state_.emplace(v1::Job(state_->record()), kLease); }
  JobState& state() { return *state_; }

 private:
  std::optional<JobState> state_;
};

TEST_F(JobStateTest, APlanNeedsEveryOfferAndEveryAcceptance) {
  EXPECT_ERROR(Offer(1, {0, 1, 2}), "waiting for ranks 0, 2 to open");
  const v1::ModelRef model = Propose({0, 1, 2}).model();
  EXPECT_ERROR(Answer(0, model), "waiting for ranks 1, 2 to accept");
  EXPECT_ERROR(Answer(2, model), "waiting for rank 1 to accept");
  EXPECT_OK(Answer(1, model));
  EXPECT_EQ(state().record().groups(0).models(0).phase(), v1::MODEL_PHASE_RUNNING);
}

TEST_F(JobStateTest, OnlyTheLastOfferAndTheLastAcceptanceWakeTheWaitingCalls) {
  const auto wakes = [&](const auto& call) {
    const uint64_t before = state().wake_revision();
    call().IgnoreError();
    return state().wake_revision() > before;
  };
  const std::vector group = {0, 1, 2};
  for (const int rank : group) EXPECT_EQ(wakes([&] { return Offer(rank, group); }), rank == 2);
  const v1::ModelRef model = Must(Offer(0, group)).model();
  for (const int rank : group) EXPECT_EQ(wakes([&] { return Answer(rank, model); }), rank == 2);
}

TEST_F(JobStateTest, ALauncherMustHaveAnId) {
  v1::JoinNodeRequest join;
  join.set_nodes(1);
  EXPECT_ERROR(state().Apply(join), "launcher's id");
  EXPECT_ERROR(state().Apply(v1::ReportExitRequest()), "launcher's id");
}

TEST_F(JobStateTest, EachGroupGetsTheBestTransportThatAllItsMembersHave) {
  EXPECT_EQ(Propose({0, 1}).transport(), v1::TRANSPORT_SHM);
  EXPECT_EQ(Propose({0, 1, 2}).transport(), v1::TRANSPORT_GLOO);
}

TEST_F(JobStateTest, EveryMemberHearsOfAMismatch) {
  Offer(0, {0, 1}).IgnoreError();
  constexpr const char* kMismatch = "rank 1 disagrees with rank 0 on \"w\": [99] against [100]";
  EXPECT_ERROR(Offer(1, {0, 1}, 99), kMismatch);
  EXPECT_ERROR(Offer(0, {0, 1}), kMismatch);
}

TEST_F(JobStateTest, EveryMemberHearsOfARefusal) {
  const v1::ModelRef model = Propose({0, 1}).model();
  EXPECT_ERROR(Answer(1, model, Exhausted("lacks 7 bytes")), "lacks 7 bytes");
  EXPECT_ERROR(Answer(0, model), "lacks 7 bytes");
}

TEST_F(JobStateTest, MalformedGroupsAreRefusedAndLeaveNoTrace) {
  const uint64_t revision = state().record().revision();
  for (const auto& group : std::vector<std::vector<int>>{{1}, {1, 0}, {0, 0}, {0, 3}, {-1, 0}}) {
    EXPECT_TRUE(absl::IsInvalidArgument(Offer(0, group).status()));
  }
  EXPECT_EQ(state().record().revision(), revision);
}

TEST_F(JobStateTest, ASilentMemberIsNamedWithinTheLeaseButOnlyToItsOwnGroups) {
  const v1::ModelRef all = Start({0, 1, 2});
  const v1::ModelRef pair = Start({0, 1});
  state().Advance(kLease / 2);
  EXPECT_FALSE(Beat(0, all).has_error());
  EXPECT_FALSE(Beat(1, all).has_error());
  state().Advance(kLease * 0.4);
  EXPECT_ERROR(FromProto(Beat(0, all).error()), "rank 2's worker is dead, frozen or cut off");
  EXPECT_FALSE(Beat(0, pair).has_error());
  EXPECT_GT(state().record().groups(0).generation(), all.generation());
}

TEST_F(JobStateTest, AMemberThatAPeerReachesKeepsItsLease) {
  const v1::ModelRef model = Start({0, 1, 2});
  std::array beats = {From<v1::HeartbeatRequest>(0), From<v1::HeartbeatRequest>(1)};
  for (int tick = 0; tick < 100; ++tick) {
    state().Advance(kLease / 10);
    for (v1::HeartbeatRequest& beat : beats) {
      *beat.mutable_probes() = Must(state().Apply(beat)).job().probes();
      for (v1::Probe& probe : *beat.mutable_probes()) probe.set_result(v1::Probe::RESULT_ALIVE);
    }
  }
  ASSERT_EQ(state().record().members(2).state(), state().record().members(0).state());
  EXPECT_FALSE(Beat(2, model).has_error());
}

TEST_F(JobStateTest, AJobOfWhichNothingIsHeardIsTakenBackUnlessItsPlacesAreWanted) {
  const v1::ModelRef model = Start({0, 1, 2});
  state().Advance(absl::Hours(12));
  for (int rank = 0; rank < kWorldSize; ++rank) {
    EXPECT_FALSE(Beat(rank, model).has_error());
    state().Advance(kLease / 10);
  }
  state().Advance(kLease);
  state().GiveUpOnSilent();
  EXPECT_TRUE(state().over());
}

TEST_F(JobStateTest, AWorkerThatALauncherHasAnnouncedDoesNotReplaceTheSilent) {
  Start({0, 1, 2});
  v1::Job record = state().record();
  record.mutable_members(0)->set_state(v1::MEMBER_STATE_STARTING);
  record.mutable_members(0)->clear_worker();
  record.mutable_members(0)->clear_incarnation();
  JobState cut_off(record, kLease);
  cut_off.Advance(2 * kLease);
  for (const int rank : {0, 1}) {
    auto request = From<v1::RegisterRequest>(rank);
    request.mutable_caller()->set_incarnation(1000);
    ASSERT_TRUE(cut_off.record().members(rank).silent());
    EXPECT_EQ(cut_off.MayReplaceSilent(request), rank == 1);
  }
}

TEST_F(JobStateTest, ARankHasOneHolderAndAnEvictedOneMustRegisterAfresh) {
  EXPECT_ERROR(Register(0, 77), "is held by");
  state().Advance(kLease);
  EXPECT_TRUE(state().over());
  EXPECT_TRUE(absl::IsPermissionDenied(Register(0, 1).status()));
  EXPECT_OK(Register(0, 77));
  EXPECT_TRUE(absl::IsPermissionDenied(state().Apply(From<v1::HeartbeatRequest>(0)).status()));
}

TEST_F(JobStateTest, AStaleGenerationIsRefused) {
  v1::ModelRef model = Propose({0, 1}).model();
  model.set_generation(model.generation() - 1);
  EXPECT_ERROR(Answer(0, model), "is stale");
}

TEST_F(JobStateTest, OnlyMembersReadAModelsRendezvous) {
  const v1::ModelRef model = Start({0, 1});
  const auto get = [&](int rank) {
    auto request = From<v1::GetRendezvousRequest>(rank);
    *request.mutable_model() = model;
    request.set_key("key");
    return state().Apply(request);
  };
  EXPECT_ERROR(get(1), "waiting for a peer");
  auto put = From<v1::PutRendezvousRequest>(0);
  *put.mutable_model() = model;
  put.set_key("key");
  put.set_value("value");
  ASSERT_OK(state().Apply(put));
  EXPECT_EQ(Must(get(1)).value(), "value");
  EXPECT_ERROR(get(2), "rank 2 has no model");
}

TEST_F(JobStateTest, ARestartGrantsFreshLeasesAndKeepsRunningModels) {
  const v1::ModelRef model = Start({0, 1});
  Offer(0, {0, 1, 2}).IgnoreError();
  state().Advance(kLease * 0.7);
  Restart();
  state().Advance(kLease * 0.7);
  const v1::ModelView view = Beat(1, model);
  EXPECT_FALSE(view.has_error() || view.closed());
  EXPECT_EQ(Propose({0, 1, 2}).directory().hosts_size(), kWorldSize);
}

TEST_F(JobStateTest, AModelThatIsNotRunningCannotBeKept) {
  Offer(0, {0, 1, 2}).IgnoreError();
  auto request = From<v1::RecoverRequest>(0);
  request.mutable_model()->set_id(state().record().groups(0).models(0).id());
  request.mutable_fault()->mutable_policy();
  EXPECT_TRUE(absl::IsNotFound(state().Apply(request).status()));
  EXPECT_FALSE(state().record().has_keeping());
}

TEST_F(JobStateTest, PeersHearOfTheEarliestDepartureAndTheLastOneClosesTheModel) {
  const v1::ModelRef model = Start({0, 1, 2});
  const auto leave = [&](int rank, uint64_t syncs) {
    auto request = From<v1::ReportRequest>(rank);
    request.mutable_leave()->set_offer_id(kWorldSize);
    request.mutable_leave()->mutable_departure()->set_syncs(syncs);
    Must(state().Apply(request));
  };
  leave(1, 9);
  leave(2, 8);
  EXPECT_EQ(Beat(0, model).departure().rank(), 2);
  leave(0, 8);
  EXPECT_TRUE(Beat(1, model).closed());
}

}  // namespace
}  // namespace shardkeep
