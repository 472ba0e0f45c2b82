// Tests that a worker's collectives and its trainer's own do not deadlock, on the imitated GPU.
#include <latch>

#include "common/base/clock.h"
#include "common/sharding/plan.h"
#include "tests/support/decay.h"
#include "tests/support/threads.h"

namespace shardkeep {
namespace {

// An NCCL communicator of the trainer's own, as for tensor parallelism or a loss.
class ProcessGroup {
 public:
  static NcclId NewId(const LocalCluster& cluster) {
    NcclId id{};
    cluster.backends[0].nccl->GetUniqueId(&id);
    return id;
  }

  ProcessGroup(const LocalCluster& cluster, int rank, const NcclId& id, Workbench& bench)
      : nccl_(*cluster.backends[rank].nccl), value_(bench.Upload(std::vector{0.0}).data()) {
    Complete(nccl_.CommInitRank(&comm_, cluster.shape.members, id, rank));
  }

  void AllReduce() {
    Complete(nccl_.AllReduce(value_, value_, 1, NcclType::kFloat64, comm_, nullptr));
  }

 private:
  void Complete(NcclResult result) {
    while (result == NcclResult::kInProgress) result = nccl_.CommGetAsyncError(comm_);
    EXPECT_EQ(result, NcclResult::kSuccess);
  }

  NcclApi& nccl_;
  NcclComm comm_ = nullptr;
  double* const value_;
};

class GpuOrderTest : public testing::TestWithParam<Level> {
 protected:
  // The short lease makes a worker give up soon on a peer that is late.
  static ClusterShape WithShortLease(int members) {
    ClusterShape shape = OnGpus(members);
    shape.lease = absl::Seconds(3);
    return shape;
  }

  const ModelSpec spec = Decay::Spec(GetParam());
};

TEST_P(GpuOrderTest, FirstLaunchesBetweenTheTrainersOwnCollectivesDoNotDeadlock) {
  constexpr int kTrained = 6;
  const std::vector<float> expected = Decay::Reference(spec, kTrained);
  const LocalCluster cluster(OnGpus(2));
  const NcclId id = ProcessGroup::NewId(cluster);
  OnEach(2, [&](int rank) {
    Decay trainer(cluster, rank, spec);
    ASSERT_TRUE(trainer.Open().ok());
    ProcessGroup group(cluster, rank, id, trainer.bench());
    int kernel = 0;
    const auto launch = [&] {
      cluster.world->Launch(*cluster.trainer_processes[rank], nullptr, absl::StrCat(++kernel),
                            [] {});
    };
    trainer.after_each_layer = [&] {
      if (rank == 0) launch();
      group.AllReduce();
      if (rank == 1) launch();
    };
    EXPECT_OK(trainer.TrainTo(kTrained));
    trainer.after_each_layer = [] {};
    ExpectClose(Must(trainer.Weights()), expected);
  });
}

// Rank 1 begins a step only when rank 0 has ended its backward pass, in which both have collectives
// of their own. Then both wait for one more, as for a loss.
TEST_P(GpuOrderTest, ARankThatIsVeryLateCostsNoDeadlockAndFewGradients) {
  constexpr int kSteady = 4;
  const std::vector<float> expected = Decay::Reference(spec, kSteady + 2);
  const LocalCluster cluster(WithShortLease(2));
  const NcclId id = ProcessGroup::NewId(cluster);
  std::latch first_is_through(1);
  OnEach(2, [&](int rank) {
    Decay trainer(cluster, rank, spec);
    ASSERT_OK(trainer.Open());
    ProcessGroup group(cluster, rank, id, trainer.bench());
    EXPECT_OK(trainer.TrainTo(kSteady));
    EXPECT_OK(trainer.Forward());
    if (rank == 1) first_is_through.wait();
    int64_t most_kept = 0;
    trainer.after_each_layer = [&] {
      most_kept = std::max<int64_t>(most_kept, trainer.gradients.use_count() - 1);
      // At stage 3 the next read would wait for it, and so for the rank that is late.
      if (GetParam() != Level::kPGOs) group.AllReduce();
    };
    EXPECT_OK(trainer.Backward());
    trainer.after_each_layer = [] {};
    if (rank == 0) first_is_through.count_down();
    EXPECT_LE(most_kept, Plan::kSlots);
    group.AllReduce();
    cluster.world->Synchronize(*cluster.trainer_processes[rank]);
    EXPECT_OK(trainer.Update());
    EXPECT_OK(trainer.TrainTo(kSteady + 2));
    ExpectClose(Must(trainer.Weights()), expected);
  });
}

INSTANTIATE_TEST_SUITE_P(Levels, GpuOrderTest, testing::ValuesIn(kLevels), NameOfLevel);

// With ten members the barrier has two levels. The last member evaluates alone for a while.
TEST(GpuSyncTest, OneRankMayReadAloneWhileTheOthersWaitForItOrHaveLeft) {
  const ModelSpec spec = Decay::Spec(Level::kPGOs, DType::kFloat32, 640, 6);
  const std::vector<float> halfway = Decay::Reference(spec, 1);
  const std::vector<float> expected = Decay::Reference(spec, 2);
  ClusterShape shape = OnGpus(10);
  shape.lease = absl::Seconds(10);
  const LocalCluster cluster(shape);
  cluster.WithWorker(9, [](fake::Process& process) { process.imports_nothing = true; });
  std::latch read(1);
  std::latch left(9);
  OnEach(10, [&](int rank) {
    std::optional<Decay> trainer(std::in_place, cluster, rank, spec);
    ASSERT_OK(trainer->Open());
    EXPECT_OK(trainer->TrainTo(1));
    if (rank == 9) {
      ExpectClose(Must(trainer->Weights()), halfway);
      read.count_down();
    }
    read.wait();
    EXPECT_OK(trainer->TrainTo(2));
    if (rank == 9) {
      left.wait();
      return ExpectClose(Must(trainer->Weights()), expected);
    }
    trainer.reset();
    left.count_down();
  });
}

TEST(GpuSyncTest, ARankThatNeverComesIsNamed) {
  for (const int absent : {0, 1}) {
    ClusterShape shape = OnGpus(2);
    shape.timeout = absl::Seconds(3);
    const LocalCluster cluster(shape);
    std::latch failed(1);
    OnEach(2, [&](int rank) {
      Decay trainer(cluster, rank, Decay::Spec(Level::kOsG));
      EXPECT_OK(trainer.Open());
      if (rank == absent) return failed.wait();
      EXPECT_ERROR(trainer.Update(), absl::StrCat("gave up waiting for rank ", absent));
      failed.count_down();
    });
  }
}

TEST(GpuAbortTest, CommunicatorsThatShareAStreamAreAbortedTogether) {
  for (int attempt = 0; attempt < 3 && !HasFailure(); ++attempt) {
    LocalCluster cluster({"daemons", 4, "nccl", fake::Timing::kRandom});
    cluster.world->deadlock_timeout = absl::Seconds(20);
    const auto locked = [&](const auto& action) {
      const std::lock_guard lock(cluster.world->mutex);
      return action(cluster.worker_processes);
    };
    std::latch started(4);
    std::latch failed(3);
    OnEach(4, [&](int rank) {
      Decay trainer(cluster, rank, Decay::Spec(Level::kOsG));
      EXPECT_OK(trainer.Open(
          {.group = {rank / 2 * 2, rank / 2 * 2 + 1}, .dp_group = {rank % 2, rank % 2 + 2}}));
      EXPECT_OK(trainer.TrainTo(1));
      EXPECT_OK(trainer.model().Synchronize());
      if (rank != 3) {
        started.arrive_and_wait();
        EXPECT_ERROR(trainer.TrainTo(2), "rank 3's worker");
        return failed.count_down();
      }
      // This GPU stands still. Its worker stops once its peers have work of both their groups on
      // their streams.
      const auto launched = [](auto& all) {
        return std::pair(all[1]->collectives, all[2]->collectives);
      };
      locked([](auto& all) { all[3]->dead = true; });
      const std::pair before = locked(launched);
      started.arrive_and_wait();
      const std::jthread stop([&] {
        const Deadline deadline(absl::Seconds(30));
        for (Backoff backoff; !deadline.passed(); backoff.Pause()) {
          const std::pair now = locked(launched);
          if (now.first >= before.first + 2 && now.second >= before.second + 2) break;
        }
        cluster.workers[3] = nullptr;
      });
      const std::jthread revive([&] {
        failed.wait();
        locked([](auto& all) { all[3]->dead = false; });
      });
      EXPECT_FALSE(trainer.TrainTo(2).ok());
    });
  }
}

}  // namespace
}  // namespace shardkeep
