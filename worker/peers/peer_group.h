#pragma once

#include <string>
#include <vector>

#include "common/base/ids.h"
#include "common/net/peer_client.h"

namespace shardkeep {

// The workers of a model, as one of them knows them.
struct PeerGroup {
  // A request about the model.
  template <typename Request>
  Request New() const {
    Request request;
    request.set_job(job);
    request.set_model_id(ToWire(model));
    return request;
  }
  int own_rank() const { return ranks[self]; }
  // These members, which must include this one, and all their twins.
  PeerGroup Only(const std::vector<int>& members) const;
  // Words a failed call to `member`, which did not do `what`.
  absl::Status Blame(int member, absl::string_view what, const absl::Status& status) const;

  std::string job;
  ModelId model;
  GenerationId generation;
  // All three by member. One that is lost has no address, and one without a twin has -1.
  std::vector<int> ranks;
  std::vector<std::string> addresses;
  std::vector<int> twins;
  int self;  // -1 for a worker that is not among them.
  absl::Duration timeout;
  Credentials credentials;
};

}  // namespace shardkeep
