#include "common/optimizers/options.h"

#include <limits>

#include "absl/strings/str_join.h"
#include "common/status.h"

namespace shardkeep {

double Options::Number(const std::string& name, double fallback) {
  return Read(name, fallback, std::numeric_limits<float>::max(), "finite and not negative");
}

double Options::Fraction(const std::string& name, double fallback) {
  return Read(name, fallback, 1, "at least 0 and less than 1");
}

double Options::Read(const std::string& name, double fallback, double limit,
                     absl::string_view expected) {
  read_.insert(name);
  const auto found = values_.find(name);
  if (found == values_.end()) return fallback;
  if (found->second >= 0 && found->second < limit) return found->second;
  error_.Update(Invalid("\"", name, "\" is ", found->second, ", but must be ", expected, "."));
  return fallback;
}

absl::Status Options::Check() const {
  for (const auto& [name, value] : values_) {
    if (!read_.contains(name)) {
      return Invalid("\"", name, "\" is not an option. There are: ", absl::StrJoin(read_, ", "),
                     ".");
    }
  }
  return error_;
}

}  // namespace shardkeep
