// Finds what limits a job's speed, for `shardkeep top`. It uses no network or clock.
#pragma once

#include <map>
#include <string>

#include "shardkeep/v1/peer.pb.h"

namespace shardkeep {

// What one member has done between two readings. Steps, samples and tokens are per second, and the
// other fields are shares of that time.
struct Activity {
  static Activity Between(const v1::InspectResponse& before, const v1::InspectResponse& after);

  double steps = 0;
  double samples = 0;
  double tokens = 0;
  double blocked = 0;
  double peer_wait = 0;
  // By stage.
  std::map<std::string, double> busy;
  std::map<std::string, double> exposed;
};

// Takes the members by rank, and returns a sentence or two.
std::string Diagnose(const std::map<int, Activity>& members);

}  // namespace shardkeep
