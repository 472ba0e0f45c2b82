#pragma once

#include <string>
#include <vector>

#include "shardkeep/v1/job.pb.h"

namespace shardkeep {

// Describes, for an operator, the notable changes from one record of a job to the next.
std::vector<std::string> EventsBetween(const v1::Job& before, const v1::Job& after);

}  // namespace shardkeep
