// Shorthands for making and passing on absl::Status.
#pragma once

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

#define SK_RETURN_IF_ERROR(expression)                            \
  do {                                                            \
    if (absl::Status sk_status = (expression); !sk_status.ok()) { \
      return sk_status;                                           \
    }                                                             \
  } while (false)

#define SK_CONCAT_INNER(a, b) a##b
#define SK_CONCAT(a, b) SK_CONCAT_INNER(a, b)
// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define SK_ASSIGN_OR_RETURN_INNER(result, target, expression) \
  auto result = (expression);                                 \
  if (!result.ok()) return result.status();                   \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)
#define SK_ASSIGN_OR_RETURN(target, expression) \
  SK_ASSIGN_OR_RETURN_INNER(SK_CONCAT(sk_result_, __LINE__), target, expression)

namespace shardkeep {

// For input that is wrong, whatever the state of the system.
template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// For input that is wrong for the present state of the system.
template <typename... Parts>
absl::Status Refused(const Parts&... parts) {
  return absl::FailedPreconditionError(absl::StrCat(parts...));
}

// For work that has ended because a member died, froze or left.
template <typename... Parts>
absl::Status Aborted(const Parts&... parts) {
  return absl::AbortedError(absl::StrCat(parts...));
}

template <typename... Parts>
absl::Status Unavailable(const Parts&... parts) {
  return absl::UnavailableError(absl::StrCat(parts...));
}

template <typename... Parts>
absl::Status TimedOut(const Parts&... parts) {
  return absl::DeadlineExceededError(absl::StrCat(parts...));
}

template <typename... Parts>
absl::Status Exhausted(const Parts&... parts) {
  return absl::ResourceExhaustedError(absl::StrCat(parts...));
}

// Puts `context` before the message of a failure.
inline absl::Status WithContext(absl::string_view context, const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(context, ": ", status.message())};
}

}  // namespace shardkeep
