#include "common/sharding/worker_directory.h"

#include "tests/support/expect.h"

namespace shardkeep {
namespace {

// Ranks 0 and 2 share a host, 2 and 3 a failure domain, and 1 has no worker.
v1::Job JobOfFour() {
  v1::Job job;
  for (int rank = 0; rank < 4; ++rank) {
    v1::Member& member = *job.add_members();
    if (rank == 1) continue;
    member.set_state(v1::MEMBER_STATE_READY);
    v1::WorkerInfo& worker = *member.mutable_worker();
    worker.set_peer_address(absl::StrCat("peer:", rank));
    worker.set_host_id(rank == 3 ? "b" : "a");
    worker.set_failure_domain(rank == 0 ? "x" : "y");
    worker.add_transports(rank == 0 ? v1::TRANSPORT_SHM : v1::TRANSPORT_GLOO);
  }
  return job;
}

TEST(WorkerDirectory, ListsWorkersByRank) {
  const v1::Directory directory = DirectoryOf(JobOfFour());
  EXPECT_EQ(directory.peer_addresses(1), "");
  EXPECT_EQ(directory.peer_addresses(3), "peer:3");
  EXPECT_EQ(directory.hosts(0), directory.hosts(2));
  EXPECT_NE(directory.hosts(2), directory.hosts(3));
  EXPECT_NE(directory.failure_domains(0), directory.failure_domains(2));
  EXPECT_EQ(directory.failure_domains(2), directory.failure_domains(3));
  EXPECT_TRUE(Allows(directory, 0, v1::TRANSPORT_SHM));
  EXPECT_FALSE(Allows(directory, 2, v1::TRANSPORT_SHM));
}

TEST(WorkerDirectory, MustListTheWholeGroup) {
  v1::OfferModelResponse proposal;
  *proposal.mutable_directory() = DirectoryOf(JobOfFour());
  EXPECT_ERROR(TakeDirectory(proposal, std::vector{0, 4}), "where all the workers are");
}

}  // namespace
}  // namespace shardkeep
