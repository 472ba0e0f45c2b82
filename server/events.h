#pragma once

#include <string>
#include <vector>

#include "shardkeep/v1/job.pb.h"

namespace shardkeep {

// Words what an operator would want to know of the changes from one record of a job to the next.
std::vector<std::string> EventsBetween(const v1::Job& before, const v1::Job& after);

}  // namespace shardkeep
