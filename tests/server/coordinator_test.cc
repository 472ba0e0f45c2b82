#include "server/coordinator.h"

#include <future>

#include "common/base/temporary_directory.h"
#include "common/net/coordinator_client.h"
#include "common/sharding/wire.h"
#include "server/service.h"
#include "tests/support/expect.h"

namespace shardkeep {
namespace {

class CoordinatorTest : public testing::Test {
 protected:
  // A heartbeat waits a tenth of this, so none here times out.
  static constexpr absl::Duration kLease = absl::Hours(1);
  static constexpr int kWorldSize = 3;

  template <typename Request>
  static Request From(int rank) {
    Request request;
    request.mutable_caller()->set_job("job");
    request.mutable_caller()->set_rank(rank);
    request.mutable_caller()->set_incarnation(rank + 1);
    return request;
  }

  std::future<absl::Status> Begin(const auto& request, auto& response) {
    const auto outcome = std::make_shared<std::promise<absl::Status>>();
    coordinator_->Handle(job_, request, response,
                         {Deadline(kLease), [] { return false; },
                          [outcome](const absl::Status& status) { outcome->set_value(status); }});
    return outcome->get_future();
  }

  static absl::Status Await(std::future<absl::Status> call) {
    const bool ended = call.wait_for(std::chrono::minutes(1)) == std::future_status::ready;
    return ended ? call.get() : TimedOut("the call has not ended");
  }

  absl::Status Register(int rank) {
    auto request = From<v1::RegisterRequest>(rank);
    request.set_world_size(kWorldSize);
    request.mutable_worker()->add_transports(v1::TRANSPORT_GLOO);
    v1::RegisterResponse response;
    return Await(Begin(request, response));
  }

  absl::Status Stop(int rank) {
    auto request = From<v1::ReportRequest>(rank);
    request.mutable_change()->set_state(v1::MEMBER_STATE_STOPPED);
    request.mutable_change()->set_reason("it was stopped");
    v1::ReportResponse response;
    return Await(Begin(request, response));
  }

  // Of rank 0 alone.
  v1::ModelRef OpenModel() {
    auto offer = From<v1::OfferModelRequest>(0);
    offer.add_group(0);
    offer.set_offer_id(1);
    *offer.mutable_spec() = ToProto(ModelSpec{.name = "m", .tensors = {{"w", {4}}}});
    v1::OfferModelResponse proposal;
    EXPECT_OK(Await(Begin(offer, proposal)));
    auto answer = From<v1::AnswerPlanRequest>(0);
    *answer.mutable_model() = proposal.model();
    v1::AnswerPlanResponse response;
    EXPECT_OK(Await(Begin(answer, response)));
    return proposal.model();
  }

  const std::string job_ = "job";
  v1::HeartbeatRequest beat_ = From<v1::HeartbeatRequest>(0);
  v1::HeartbeatResponse view_;
  const TemporaryDirectory scratch_ = Must(TemporaryDirectory::Make());
  const std::unique_ptr<Coordinator> coordinator_ =
      Must(Coordinator::Open(scratch_.path() / "state.db", kLease));
};

TEST_F(CoordinatorTest, AHeartbeatWaitsThroughChangesThatDoNotConcernItsMember) {
  ASSERT_OK(Register(0));
  ASSERT_OK(Await(Begin(beat_, view_)));
  beat_.set_seen_revision(view_.revision());
  std::future<absl::Status> heartbeat = Begin(beat_, view_);

  ASSERT_OK(Register(1));
  ASSERT_OK(Register(2));
  ASSERT_OK(Stop(2));
  ASSERT_OK(Stop(1));
  ASSERT_OK(Stop(0));
  EXPECT_ERROR(Await(std::move(heartbeat)), "it was stopped");
}

TEST_F(CoordinatorTest, AHeartbeatEndsWhenItsMemberHasOpenedAModelThatItDoesNotAskAbout) {
  ASSERT_OK(Register(0));
  ASSERT_OK(Await(Begin(beat_, view_)));
  beat_.set_seen_revision(view_.revision());
  std::future<absl::Status> heartbeat = Begin(beat_, view_);

  OpenModel();
  EXPECT_OK(Await(std::move(heartbeat)));
}

TEST_F(CoordinatorTest, PublishingAKeyEndsTheWaitForIt) {
  ASSERT_OK(Register(0));
  auto get = From<v1::GetRendezvousRequest>(0);
  *get.mutable_model() = OpenModel();
  get.set_key("wanted");
  v1::GetRendezvousResponse got;
  std::future<absl::Status> wait = Begin(get, got);

  for (const std::string key : {"other", "wanted"}) {
    auto put = From<v1::PutRendezvousRequest>(0);
    *put.mutable_model() = get.model();
    put.set_key(key);
    put.set_value(key + " value");
    v1::PutRendezvousResponse response;
    EXPECT_OK(Await(Begin(put, response)));
  }
  EXPECT_OK(Await(std::move(wait)));
  EXPECT_EQ(got.value(), "wanted value");
}

TEST_F(CoordinatorTest, StoppingEndsTheCallsThatWaitAndThoseThatComeLater) {
  ASSERT_OK(Register(0));
  ASSERT_OK(Await(Begin(beat_, view_)));
  beat_.set_seen_revision(view_.revision());
  std::future<absl::Status> heartbeat = Begin(beat_, view_);
  ASSERT_OK(Register(1));

  coordinator_->Stop();
  EXPECT_ERROR(Await(std::move(heartbeat)), "stopping");
  EXPECT_ERROR(Register(2), "stopping");
}

// Its request waits for a launcher of node 0, which never comes.
class CoordinatorClientTest : public testing::Test {
 protected:
  CoordinatorClientTest() {
    request_.set_job("job");
    request_.set_nodes(2);
    request_.set_members_per_node(1);
    request_.set_node_rank(1);
    request_.set_launcher(1);
  }

  std::unique_ptr<CoordinatorServer> Serve(const Address& address) const {
    return Must(CoordinatorServer::Start({address, scratch_.path() / "db", absl::Hours(1)}));
  }

  v1::JoinNodeRequest request_;
  const TemporaryDirectory scratch_ = Must(TemporaryDirectory::Make());
  const ReservedPort port_ = Must(ReservePort({"127.0.0.1", 0}));
  std::unique_ptr<CoordinatorServer> server_ = Serve(port_.address);
  const CoordinatorClient client_{port_.address};
};

TEST_F(CoordinatorClientTest, ACallThatTimesOutSaysWhatItWaitedFor) {
  EXPECT_ERROR(client_.Call(request_, {absl::Seconds(5)}), "after 5s of waiting for node 0");
}

TEST_F(CoordinatorClientTest, AFailedCheckCancelsACallThatWaits) {
  int checks = 0;
  const auto check = [&] { return ++checks < 3 ? absl::OkStatus() : Aborted("no longer wanted"); };
  const Deadline soon(absl::Seconds(30));  // The coordinator would wait for a minute.
  EXPECT_ERROR(client_.Call(request_, {absl::Hours(1), check}), "no longer wanted");
  EXPECT_FALSE(soon.passed());
}

TEST_F(CoordinatorClientTest, ACallWaitsThroughARestart) {
  int checks = 0;
  const auto check = [&] {
    if (++checks == 2) server_ = nullptr;
    if (checks != 4) return absl::OkStatus();
    server_ = Serve(port_.address);
    v1::JoinNodeRequest first = request_;
    first.set_node_rank(0);
    first.set_launcher(2);
    return client_.Call(first, {absl::Minutes(1)}).status();
  };
  EXPECT_EQ(Must(client_.Call(request_, {absl::Minutes(1), check})).ranks(0), 1);
}

}  // namespace
}  // namespace shardkeep
