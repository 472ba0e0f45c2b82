#pragma once

#include <memory>
#include <span>

#include "absl/status/status.h"
#include "common/sharding/manifest.h"
#include "shardkeep/v1/job.pb.h"

namespace shardkeep {

struct ModelOffer {
  std::shared_ptr<const ModelSpec> spec;
  v1::Ties ties;
};

// Checks that the offers of all `ranks` fit together, and enters the cells and plans into `model`.
absl::Status PlanModel(std::span<const int> ranks, std::span<const ModelOffer> offers,
                       v1::Model& model);

}  // namespace shardkeep
