#include "client/internal/reshard_channel.h"

#include <algorithm>

#include "common/sharding/wire.h"
#include "common/status.h"

namespace shardkeep {

absl::StatusOr<std::unique_ptr<ReshardChannel>> ReshardChannel::Open(
    std::shared_ptr<Connection> connection, const std::vector<int>& group) {
  constexpr int64_t kPage = 4096;
  // Each round waits for the device and takes a vote. A GPU is faster, so it needs larger rounds.
  const int64_t pages_each_way =
      connection->device().info().kind == DeviceKind::kCpu ? 2048 : 16384;
  const int64_t others = std::max<int64_t>(std::ssize(group) - 1, 1);
  const int64_t lane_bytes = std::max<int64_t>(pages_each_way / others, 1) * kPage;
  const ModelSpec spec{.name = "reshard",
                       .tensors = {{"lanes", {2 * others * lane_bytes}, DType::kByte, false}},
                       .device = connection->device().info().kind,
                       .reshard_channel = true};
  SK_ASSIGN_OR_RETURN(Plan plan, Plan::Make(spec, static_cast<int>(group.size())));
  const auto self = std::ranges::find(group, connection->place().rank) - group.begin();
  std::unique_ptr<ReshardChannel> result(
      new ReshardChannel(connection, std::move(plan), static_cast<int>(self), lane_bytes));
  v1::TrainerMessage request;
  *request.mutable_open()->mutable_spec() = ToProto(spec);
  request.mutable_open()->mutable_group()->Add(group.begin(), group.end());
  SK_ASSIGN_OR_RETURN(const auto answer, result->channel_.Ask(std::move(request)));
  if (answer.opened().plan_digest() != result->plan_.digest()) {
    return Refused("the trainer and its worker derive different plans. Run one release in both.");
  }
  SK_ASSIGN_OR_RETURN(result->arena_,
                      TrainerArena::Attach(std::move(connection), answer.opened(), nullptr));
  return result;
}

absl::Status ReshardChannel::Swap(std::span<const int64_t> outgoing,
                                  std::span<const int64_t> incoming, const std::string& description,
                                  const std::string& objection) {
  v1::TrainerMessage request;
  v1::Exchange& exchange = *request.mutable_exchange();
  exchange.set_description(description);
  exchange.set_objection(objection);
  for (int member = 0; member < std::ssize(outgoing); ++member) {
    if (outgoing[member] + incoming[member] == 0) continue;
    v1::Exchange::Leg& leg = *exchange.add_legs();
    leg.set_member(member);
    leg.set_outgoing_offset(OffsetOf(member));
    leg.set_outgoing_bytes(outgoing[member]);
    leg.set_incoming_offset(OffsetOf(member) + lane_bytes_);
    leg.set_incoming_bytes(incoming[member]);
  }
  SK_ASSIGN_OR_RETURN(const auto answer, channel_.Ask(std::move(request)));
  const std::string& refusal = answer.exchanged().refusal();
  return refusal.empty() ? absl::OkStatus() : Invalid(refusal);
}

}  // namespace shardkeep
