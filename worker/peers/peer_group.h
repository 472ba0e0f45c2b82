#pragma once

#include <string>
#include <vector>

#include "common/base/ids.h"
#include "common/net/peer_client.h"

namespace shardkeep {

// The ranks and addresses of a model's workers, and this worker's place among them.
struct PeerGroup {
  // Returns a request that names the job and the model.
  template <typename Request>
  Request New() const {
    Request request;
    request.set_job(job);
    request.set_model_id(ToWire(model));
    return request;
  }
  int own_rank() const { return ranks[self]; }
  // Returns the subgroup of `members`, which must include this member and all their twins.
  PeerGroup Only(const std::vector<int>& members) const;
  // Turns a failed call to `member` into an error that says that it did not do `what`.
  absl::Status Explain(int member, absl::string_view what, const absl::Status& status) const;

  std::string job;
  ModelId model;
  GenerationId generation;
  // These three are indexed by member. A lost member has no address, and -1 means no twin.
  std::vector<int> ranks;
  std::vector<std::string> addresses;
  std::vector<int> twins;
  int self;  // -1 for a worker that is not among them.
  absl::Duration timeout;
  Credentials credentials;
};

}  // namespace shardkeep
