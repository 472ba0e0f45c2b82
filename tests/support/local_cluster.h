#pragma once

#include <memory>
#include <vector>

#include "client/session.h"
#include "server/service.h"
#include "tests/support/expect.h"
#include "tests/support/scratch.h"
#include "worker/worker.h"

namespace shardkeep {

// A coordinator, workers and their trainers' sessions in one process, over real sockets, so that
// the sanitizers see them all.
struct LocalCluster {
  LocalCluster(int members, const std::string& transport)
      : coordinator(Must(CoordinatorServer::Start(
            {{"127.0.0.1", 0}, scratch.File("state.db"), absl::Seconds(30)}))) {
    for (int rank = 0; rank < members; ++rank) {
      workers.push_back(Must(Worker::Start({.coordinator = coordinator->address(),
                                            .job = "job",
                                            .rank = rank,
                                            .world_size = members,
                                            .socket_path = scratch.File(absl::StrCat(rank)),
                                            .transport = transport,
                                            .timeout = absl::Seconds(60)})));
      sessions.push_back(Must(Session::Connect({.worker = workers.back()->address()})));
    }
  }

  const Scratch scratch;
  std::unique_ptr<CoordinatorServer> coordinator;
  std::vector<std::unique_ptr<Worker>> workers;
  std::vector<std::unique_ptr<Session>> sessions;
};

}  // namespace shardkeep
