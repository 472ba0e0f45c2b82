// The methods of Model that read and change the averaged gradients.
#include <algorithm>
#include <cmath>

#include "client/internal/model_impl.h"

namespace shardkeep {
namespace {

v1::Edit EditOf(v1::Edit::Kind kind) {
  v1::Edit edit;
  edit.set_kind(kind);
  return edit;
}

}  // namespace

absl::StatusOr<std::vector<int>> Model::TensorsWithGradients() {
  if (!state_->used) SK_RETURN_IF_ERROR(state_->Measure(v1::Measure::REACH_PART).status());
  return *state_->used;
}

absl::StatusOr<double> Model::GradientNorm(std::span<const int> tensors) {
  if (state_->norms.empty()) SK_RETURN_IF_ERROR(state_->Measure(v1::Measure::REACH_ALL).status());
  double squares = 0;
  for (const int tensor : tensors) {
    SK_RETURN_IF_ERROR(state_->CheckTensor(tensor));
    squares += state_->norms[tensor] * state_->norms[tensor];
  }
  return std::sqrt(squares);
}

absl::StatusOr<double> Model::JointGradientNorm(std::span<const int> tensors) {
  if (state_->parts == 1) return GradientNorm(tensors);
  for (const int tensor : tensors) SK_RETURN_IF_ERROR(state_->CheckTensor(tensor));
  return state_->Measure(v1::Measure::REACH_JOINT, tensors);
}

absl::StatusOr<bool> Model::HasOverflowed() {
  SK_RETURN_IF_ERROR(GradientNorm({}).status());
  const auto finite = [](double norm) { return std::isfinite(norm); };
  return state_->overflow || !std::ranges::all_of(state_->norms, finite);
}

absl::StatusOr<double> Model::ClipGradientNorm(std::span<const int> tensors, double max_norm) {
  if (!(max_norm >= 0)) return Invalid("max_norm is ", max_norm, ", but must not be negative.");
  SK_ASSIGN_OR_RETURN(const double norm, JointGradientNorm(tensors));
  const double factor = max_norm / (norm + 1e-6);  // As in PyTorch.
  if (factor < 1) SK_RETURN_IF_ERROR(ScaleGradients(tensors, factor));
  return norm;
}

absl::StatusOr<double> Model::GradientStatistic(int tensor, Statistic statistic) {
  SK_RETURN_IF_ERROR(state_->CheckTensor(tensor));
  if (!state_->statistics.contains(statistic)) {
    v1::TrainerMessage request;
    request.mutable_query()->set_statistic(static_cast<v1::Query::Statistic>(statistic));
    SK_ASSIGN_OR_RETURN(const auto answer, state_->AskAboutGradients(std::move(request)));
    const auto& values = answer.statistics().values();
    state_->statistics[statistic].assign(values.begin(), values.end());
  }
  return state_->statistics[statistic].at(tensor);
}

absl::Status Model::ReadGradient(int tensor, float* target) {
  SK_RETURN_IF_ERROR(state_->CheckFloat(tensor));
  const Plan& plan = state_->plan;
  const Placement& placement = plan.placement(tensor);
  for (int bucket = placement.first_bucket; bucket < placement.end_bucket; ++bucket) {
    v1::TrainerMessage request;
    request.mutable_query()->mutable_piece()->set_tensor(tensor);
    request.mutable_query()->mutable_piece()->set_bucket(bucket);
    SK_RETURN_IF_ERROR(state_->AskAboutGradients(std::move(request)).status());
    SK_ASSIGN_OR_RETURN(
        const RouteLayout layout,
        RouteLayout::Make(plan, member(),
                          LegsOf(plan, v1::Leg::ARRAY_GRADIENT, tensor, bucket, member())));
    for (const RouteLayout::Run& run : layout.as_trainer) {
      state_->arena->Copy(state_->arena->bytes().subspan(run.offset, run.bytes()),
                          reinterpret_cast<std::byte*>(target + run.piece.tensor_offset));
    }
  }
  return absl::OkStatus();
}

absl::Status Model::WriteGradient(int tensor, const float* values, int64_t checksum) {
  SK_RETURN_IF_ERROR(state_->CheckFloat(tensor));
  SK_RETURN_IF_ERROR(state_->SettleGradients());  // This frees the slot.
  state_->ForgetMeasurements();
  state_->used.reset();
  const Plan& plan = state_->plan;
  const std::vector<Extent> extents = plan.Extents(tensor);
  const Placement& placement = plan.placement(tensor);
  for (int bucket = placement.first_bucket; bucket < placement.end_bucket; ++bucket) {
    for (const Extent& extent : extents) {
      if (extent.bucket != bucket || extent.member != member()) continue;
      state_->arena->Copy(std::as_bytes(std::span(values + extent.tensor_offset, extent.count)),
                          &state_->arena->bytes()[plan.slot_offset(0)]);
    }
    v1::TrainerMessage request;
    v1::Edit& edit = *request.mutable_edit() = EditOf(v1::Edit::KIND_WRITE);
    edit.add_tensors(tensor);
    edit.set_bucket(bucket);
    edit.set_checksum(checksum);
    SK_RETURN_IF_ERROR(state_->channel->Ask(std::move(request)).status());
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> Model::ClearsAlone() {
  SK_RETURN_IF_ERROR(state_->CheckStarted());
  if (state_->plan.trainers() == 1 || !state_->scheduler->has_unsettled()) return false;
  SK_RETURN_IF_ERROR(state_->scheduler->Flush());
  v1::TrainerMessage request;
  request.mutable_retract();
  SK_ASSIGN_OR_RETURN(const auto answer, state_->channel->Ask(std::move(request)));
  return answer.retraction().alone();
}

absl::StatusOr<bool> Model::ReadContribution(int tensor, float* target) {
  SK_RETURN_IF_ERROR(state_->CheckFloat(tensor));
  return state_->scheduler->contributions().Read(tensor, target, *state_->channel);
}

absl::Status Model::DisownGradients(std::span<const int> tensors) {
  return state_->Edit(EditOf(v1::Edit::KIND_DISOWN), tensors);
}

absl::Status Model::ScaleGradients(std::span<const int> tensors, double factor) {
  if (factor == 1) return absl::OkStatus();
  v1::Edit edit = EditOf(v1::Edit::KIND_SCALE);
  edit.set_factor(factor);
  return state_->Edit(std::move(edit), tensors);
}

absl::Status Model::ClampGradients(std::span<const int> tensors, double low, double high) {
  v1::Edit edit = EditOf(v1::Edit::KIND_CLAMP);
  edit.set_low(low);
  edit.set_high(high);
  return state_->Edit(std::move(edit), tensors);
}

absl::Status Model::ZeroGradients(std::span<const int> tensors) {
  return state_->Edit(EditOf(v1::Edit::KIND_ZERO), tensors);
}

absl::Status Model::CreateZeroGradients(std::span<const int> tensors) {
  v1::Edit edit = EditOf(v1::Edit::KIND_ZERO);
  edit.set_create(true);
  return state_->Edit(std::move(edit), tensors);
}

absl::Status Model::DropGradients(std::span<const int> tensors) {
  return state_->Edit(EditOf(v1::Edit::KIND_DROP), tensors);
}

}  // namespace shardkeep
