#include "server/spec_cache.h"

#include "common/sharding/wire.h"
#include "common/status.h"

namespace shardkeep {

absl::StatusOr<std::shared_ptr<const ModelSpec>> SpecCache::Get(const v1::ModelSpec& offered) {
  std::erase_if(specs_, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<const ModelSpec>& known = specs_[offered.SerializeAsString()];
  if (auto spec = known.lock()) return spec;
  auto spec = std::make_shared<const ModelSpec>(FromProto(offered));
  SK_RETURN_IF_ERROR(Validate(*spec));
  known = spec;
  return spec;
}

}  // namespace shardkeep
