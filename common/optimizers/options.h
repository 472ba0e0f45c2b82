// The types and macros that every optimizer's rule uses.
#pragma once

#include <cmath>
#include <cstdint>
#include <map>
#include <set>
#include <string>

#include "absl/status/status.h"

// Marks arithmetic that a device compiles into its own loop. Such a function is a template over a
// value type V, which is float or a vector of floats, and may use V(float), + - * /, Sqrt and Max.
#ifdef __CUDACC__
#define SK_KERNEL __host__ __device__ __forceinline__
#else
#define SK_KERNEL [[gnu::always_inline]] inline
#endif

namespace shardkeep {

SK_KERNEL float Sqrt(float value) { return sqrtf(value); }
SK_KERNEL float Max(float a, float b) { return a > b ? a : b; }

// The most values that an optimizer may keep for each weight.
inline constexpr int kMaxMoments = 3;

// The optimizer's record of a tensor before the present update.
struct History {
  int64_t updates = 0;
  int moments = 0;  // How many of its moments have been initialised.
};

// Reads a parameter group's options, and remembers the first that is wrong.
class Options {
 public:
  explicit Options(std::map<std::string, double> values) : values_(std::move(values)) {}

  // The result is finite and not negative.
  double Number(const std::string& name, double fallback);
  // The result lies in [0, 1).
  double Fraction(const std::string& name, double fallback);
  bool Flag(const std::string& name) { return Number(name, 0) != 0; }

  // Also fails for an option that nobody has read, which would otherwise be ignored in silence.
  absl::Status Check() const;

 private:
  double Read(const std::string& name, double fallback, double limit, absl::string_view expected);

  std::map<std::string, double> values_;
  std::set<std::string> read_;
  absl::Status error_;
};

// Applies the options "maximize" and "weight_decay" to a gradient.
class Slope {
 public:
  explicit Slope(Options& options)
      : sign_(options.Flag("maximize") ? -1 : 1),
        decay_(static_cast<float>(options.Number("weight_decay", 0))) {}

  template <typename V>
  SK_KERNEL V Of(const V& weight, const V& gradient) const {
    const V slope = gradient * V(sign_);
    return decay_ != 0 ? slope + weight * V(decay_) : slope;
  }

 private:
  float sign_;
  float decay_;
};

}  // namespace shardkeep
