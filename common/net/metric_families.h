#pragma once

#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

#include <vector>

#include "absl/strings/str_cat.h"

namespace shardkeep {

// Collects the samples of one scrape. Include it from .cc files only.
class MetricFamilies {
 public:
  using Type = prometheus::MetricType;
  using Labels = std::vector<prometheus::ClientMetric::Label>;

  // Every sample gets these labels after its own.
  explicit MetricFamilies(Labels common = {}) : common_(std::move(common)) {}

  // Later samples belong to this family.
  void Begin(const char* name, Type type, const char* help) {
    families_.push_back({absl::StrCat("shardkeep_", name), help, type, {}});
  }
  template <typename Number>
  prometheus::ClientMetric& Add(Number value, Labels labels = {}) {
    prometheus::ClientMetric& sample = families_.back().metric.emplace_back();
    sample.label = std::move(labels);
    sample.label.insert(sample.label.end(), common_.begin(), common_.end());
    sample.counter.value = sample.gauge.value = static_cast<double>(value);
    return sample;
  }
  std::string Text() const { return prometheus::TextSerializer().Serialize(families_); }

 private:
  const Labels common_;
  std::vector<prometheus::MetricFamily> families_;
};

}  // namespace shardkeep
